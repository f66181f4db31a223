/* Things that happen while a call is under way, and signals that come at odd times. */
#include "cases.h"
#include <sys/epoll.h>
#include <sys/uio.h>
#include <x86intrin.h>

enum { LARGE = 2 << 20 };
static char data[LARGE];
static int ends[2];

static int new_file(long size) {
    int file = memfd_create("midway", 0);
    CHECK(ftruncate(file, size) == 0);
    return file;
}

static void shared_during_a_read(void) {
    int file = new_file(PAGE);
    CHECK(pipe(ends) == 0);
    pid_t reader = IN_CHILD(char *mine = map(PAGE, MAP_SHARED, file);
                            CHECK(write(ends[1], "a", 1) == 1);
                            while (read(ends[0], mine, 1) == 1 && *mine != 'b') {});
    usleep(50000);
    volatile char *byte = map(PAGE, MAP_SHARED, file);
    CHECK(write(ends[1], "b", 1) == 1);
    while (*byte != 'b') {}
    CHECK(status_of(reader) == 0);
}

static void mapped_during_a_write(void) {
    for (int round = 0; round < 6; round++) {
        int file = new_file(LARGE);
        pid_t writer = IN_CHILD(for (int value = 1; value < 4; value++)
                                    CHECK(pwrite(file, memset(data, value, LARGE), LARGE, 0) == LARGE));
        usleep(round * 700);
        volatile char *bytes = mmap(NULL, LARGE, PROT_READ, MAP_SHARED, file, 0);
        /* Replay checks the arguments. */
        close(1000 + bytes[0] + 4 * bytes[LARGE - 1]);
        CHECK(status_of(writer) == 0 && bytes[LARGE - 1] == 3);
    }
}

static void *feed(void *unused) { return usleep(20000), (void *)write(ends[1], "s", 1); }

static void spliced_into_a_mapping(void) {
    int file = new_file(1);
    volatile char *bytes = map(PAGE, MAP_SHARED, file);
    CHECK(pipe(ends) == 0);
    start_thread(feed, NULL);
    CHECK(splice(ends[0], NULL, file, &(loff_t){0}, 1, 0) == 1);
    CHECK(pwritev2(file, &(struct iovec){"t", 1}, 1, 0, RWF_APPEND) == 1);
    SAY("%c%c", bytes[0], bytes[1]);
}

static void do_nothing(int signal, siginfo_t *info, void *context) {}

static void splice_interrupted(void) {
    int file = new_file(1);
    volatile char *bytes = map(PAGE, MAP_SHARED, file);
    CHECK(pipe(ends) == 0);
    handle(SIGALRM, do_nothing, 0), ualarm(5000, 5000);
    FAILS_WITH(EINTR, splice(ends[0], NULL, file, &(loff_t){0}, 1, 0));
    handle(SIGALRM, do_nothing, SA_RESTART);
    start_thread(feed, NULL);
    CHECK(splice(ends[0], NULL, file, &(loff_t){0}, 1, 0) == 1 && bytes[0] == 's');
}

/* Each change of mask makes it look for signals, so it takes those that woke its sibling. */
static void *change_masks(void *unused) {
    sigset_t all, old;
    sigfillset(&all);
    for (;;)
        sigprocmask(SIG_BLOCK, &all, &old), sigprocmask(SIG_SETMASK, &old, NULL);
    return NULL;
}

static void ignored_by_a_sibling(void) {
    pid_t parent = getpid(), sender = IN_CHILD(while (kill(parent, SIGWINCH) == 0) usleep(1000));
    start_thread(change_masks, NULL);
    SAY("waited: %d", epoll_wait(epoll_create1(0), &(struct epoll_event){}, 1, 150));
    kill(sender, SIGKILL);
    status_of(sender);
}

static void report(int signal, siginfo_t *info, void *context) { SAY("code %d", info->si_code); }

static void fault_sent_again(void) {
    handle(SIGTRAP, report, 0);
    siginfo_t info = {.si_signo = SIGTRAP, .si_code = TRAP_BRKPT};
    for (int twice = 0; twice < 2; twice++)
        CHECK(syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), SIGTRAP, &info) == 0);
}

static void pending_at_a_trap(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGSEGV);
    handle(SIGSEGV, report, 0);
    sigprocmask(SIG_BLOCK, &set, NULL);
    raise(SIGSEGV);
    kill(getpid(), SIGSEGV);
    CHECK(__rdtsc() != 0);
    SAY("unblocking");
    sigprocmask(SIG_UNBLOCK, &set, NULL);
}

int main(int argc, char **argv) {
    CASE(shared_during_a_read);
    CASE(mapped_during_a_write);
    CASE(spliced_into_a_mapping);
    CASE(splice_interrupted);
    CASE(ignored_by_a_sibling);
    CASE(fault_sent_again);
    CASE(pending_at_a_trap);
}
