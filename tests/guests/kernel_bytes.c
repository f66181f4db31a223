/* Bytes that the kernel gives or takes where the recorder cannot simply look. */
#include "cases.h"
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>

static char *write_only(size_t length) { return mmap(NULL, length, PROT_WRITE, ANONYMOUS, -1, 0); }

static void output_from_write_only_memory(void) {
    char *pages = write_only(2 * PAGE), *text = memcpy(pages + PAGE - 3, "across\n", 7);
    CHECK(mprotect(pages, PAGE, PROT_READ) == 0);
    struct iovec *vector = (struct iovec *)(pages + PAGE + 64);
    *vector = (struct iovec){text, 7};
    CHECK(write(1, text, 7) == 7 && writev(1, vector, 1) == 7);
}

static volatile int code_seen;
static void note_code(int signal, siginfo_t *info, void *context) { code_seen = info->si_code; }

static void input_to_write_only_memory(void) {
    stack_t stack = {.ss_sp = write_only(16 * PAGE), .ss_size = 16 * PAGE};
    CHECK(sigaltstack(&stack, NULL) == 0);
    handle(SIGUSR2, note_code, SA_ONSTACK);
    raise(SIGUSR2);
    char *name = write_only(PAGE);
    CHECK(readlink("/proc/self/root", name, 8) == 1);
    SAY("%d %s", code_seen, name);
}

static void *idle(void *unused) { return pause(), NULL; }

/* The request's number declares no output, and the output is behind a pointer in its argument. */
static void ioctl_through_a_pointer(void) {
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    for (int round = 0; round < 3; round++) {
        struct ethtool_value *link = map(PAGE, ANONYMOUS, -1);
        *link = (struct ethtool_value){ETHTOOL_GLINK, 77};
        struct ifreq request = {.ifr_name = "lo", .ifr_data = (char *)link};
        int result = ioctl(fd, SIOCETHTOOL, &request);
        SAY("%d %u", result, link->data);
        start_thread(idle, NULL);
    }
    FAILS_WITH(EBADF, ioctl(900, _IO('q', 1)));
    FAILS_WITH(ENOTTY, ioctl(open("/dev/null", O_RDONLY), _IO('q', 1)));
}

static void futex_nodes(void) {
    enum { WAKE = 454, REQUEUE = 456, FLAGS = 2 | 4 | 128 };
    static _Alignas(8) int words[3][2] = {{0, -1}, {0, -1}, {0, -1}};
    uint64_t pair[2][3] = {{0, (uintptr_t)words[0], FLAGS}, {0, (uintptr_t)words[1], FLAGS}};
    long requeued = syscall(REQUEUE, pair, 0, 1, 1), woken = syscall(WAKE, words[2], 1L, 1, FLAGS);
    SAY("%ld %ld: %d %d %d", requeued, woken, words[0][1] < 0, words[1][1] < 0, words[2][1] < 0);
}

/* Run only by name, since what it prints varies. */
static void copies(void) {
    int source = open("/proc/sys/kernel/random/uuid", O_RDONLY), ends[2];
    off_t offset = 0;
    CHECK(sendfile(1, source, &offset, 100) == 37 && offset == 37);
    CHECK(sendfile(1, source, NULL, 100) == 37 && lseek(source, 0, SEEK_CUR) == 37);
    CHECK(pipe(ends) == 0);
    FAILS_WITH(EAGAIN, splice(ends[0], NULL, 1, NULL, 100, SPLICE_F_NONBLOCK));
    pid_t child = IN_CHILD(usleep(20000), dprintf(ends[1], "piped\n"));
    close(ends[1]);
    CHECK(tee(ends[0], 1, 2, 0) == 2 && splice(ends[0], NULL, 1, NULL, 100, 0) == 6);
    CHECK(splice(ends[0], NULL, 1, NULL, 100, 0) == 0 && status_of(child) == 0);
}

int main(int argc, char **argv) {
    CASE(output_from_write_only_memory);
    CASE(input_to_write_only_memory);
    CASE(ioctl_through_a_pointer);
    CASE(futex_nodes);
    if (argc > 1)
        CASE(copies);
}
