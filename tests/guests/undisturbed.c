/* Transfers and socket timeouts under a hail of ignored signals, and reads into bad buffers. */
#include "cases.h"
#include <netinet/in.h>
#include <sys/random.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/uio.h>

enum { SIZE = 4 << 20, WAIT_MS = 150 };

static char data[SIZE];
static int ends[2];

static void *idle(void *unused) {
    sigset_t all;
    sigfillset(&all), sigprocmask(SIG_BLOCK, &all, NULL);
    return pause(), unused;
}

/* The kernel wakes the first thread for a signal, but one that changes its mask may take it. */
static void *snatch(void *unused) {
    sigset_t some = {0};
    sigaddset(&some, SIGUSR1);
    for (;;)
        sigprocmask(SIG_BLOCK, &some, NULL), sigprocmask(SIG_UNBLOCK, &some, NULL);
}

static void nothing(int signal, siginfo_t *info, void *context) {}

/* With a second thread, outputs go through scratch space. The trap flag ends the trace. */
static void begin(int type) {
    CHECK(socketpair(AF_UNIX, type, 0, ends) == 0);
    if (getenv("THREADED"))
        start_thread(idle, NULL);
    if (getenv("SNATCHED")) {
        start_thread(snatch, NULL);
        /* It does not get the core as soon as it is woken. */
        CHECK(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}) == 0);
    }
    handle(SIGTRAP, nothing, 0);
    if (getenv("ENDED"))
        __asm__ volatile("lea -128(%%rsp), %%rsp; pushf; orw $0x100, (%%rsp); popf; nop;"
                         "pushf; andw $~0x100, (%%rsp); popf; lea 128(%%rsp), %%rsp" ::: "cc");
}

static void hail(int type) {
    begin(type);
    signal(SIGALRM, SIG_IGN);
    ualarm(1000, 3000);
}

static void devices(void) {
    hail(SOCK_STREAM);
    int random = open("/dev/urandom", O_RDONLY), zero = open("/dev/zero", O_RDONLY);
    struct iovec halves[] = {{data + SIZE / 2, SIZE / 2}, {data, SIZE / 2}};
    CHECK(getrandom(data, SIZE, 0) == SIZE && read(random, data, SIZE) == SIZE);
    CHECK(memcmp(data + SIZE - 16, (char[16]){0}, 16) != 0 && readv(zero, halves, 2) == SIZE);
    CHECK(data[0] == 0 && memcmp(data, data + 1, SIZE - 1) == 0);
}

static void send_slowly(const char *letters) {
    IN_CHILD(for (; *letters; usleep(15000)) write(ends[1], letters++, 1));
}

static void waits_for_all(void) {
    hail(SOCK_STREAM);
    send_slowly("abcdef");
    struct msghdr header = {.msg_iov = (struct iovec[]){{data + 5, 1}, {data + 3, 2}}, .msg_iovlen = 2};
    CHECK(recv(ends[0], data, 3, MSG_WAITALL) == 3 && recvmsg(ends[0], &header, MSG_WAITALL) == 3);
    SAY("%s", data);
}

static void messages(void) {
    hail(SOCK_DGRAM);
    static struct iovec parts[40];
    static struct mmsghdr all[40];
    for (int index = 0; index < 40; index++) {
        parts[index] = (struct iovec){data + index, index < 3 ? 1 : 30000};
        all[index].msg_hdr = (struct msghdr){.msg_iov = parts + index, .msg_iovlen = 1};
    }
    send_slowly("abcd");
    CHECK(recvmmsg(ends[0], all, 3, 0, NULL) == 3 && recv(ends[0], data + 3, 1, 0) == 1);
    SAY("%s", data);
    IN_CHILD(for (int index = 0; index < 40; index++) usleep(2000), read(ends[1], data, SIZE));
    CHECK(sendmmsg(ends[0], all, 40, 0) == 40 && all[39].msg_len == 30000);
}

static void sends_a_file(void) {
    hail(SOCK_STREAM);
    int file = memfd_create("file", 0);
    off_t offset = 0;
    CHECK(ftruncate(file, SIZE) == 0);
    IN_CHILD(close(ends[0]); while (read(ends[1], data, SIZE) > 0) usleep(2000));
    CHECK(sendfile(ends[0], file, &offset, SIZE + 1) == SIZE && offset == SIZE);
}

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int limited(int fd, int option) {
    CHECK(setsockopt(fd, SOL_SOCKET, option, &(struct timeval){0, WAIT_MS * 1000}, 16) == 0);
    return fd;
}

/* The signals never stop, so a timeout that began afresh each time would never pass. */
static void timeouts(void) {
    hail(SOCK_STREAM);
    for (int round = 0; round < 2; round++) {
        long start = milliseconds();
        FAILS_WITH(EAGAIN, read(limited(ends[0], SO_RCVTIMEO), data, 1));
        CHECK(milliseconds() - start >= WAIT_MS - 10);
    }
    CHECK(write(limited(ends[0], SO_SNDTIMEO), data, SIZE) < SIZE);

    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (void *)&address, 16) == 0 && listen(listener, 0) == 0);
    CHECK(getsockname(listener, (void *)&address, &(socklen_t){16}) == 0);
    CHECK(connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, 16) == 0);
    int second = limited(socket(AF_INET, SOCK_STREAM, 0), SO_SNDTIMEO);
    FAILS_WITH(EINPROGRESS, connect(second, (void *)&address, 16));
}

static void bad_buffers(void) {
    begin(SOCK_STREAM);
    char *good = map(2 * PAGE, ANONYMOUS, -1), *bad = good + PAGE;
    CHECK(mprotect(bad, PAGE, PROT_READ) == 0);
    for (int room = 0; room < 7; room += 3) {
        CHECK(write(ends[1], "hello", 5) == 5);
        long first = read(ends[0], bad - room, 100);
        SAY("%ld %ld %.5s", first, recv(ends[0], good, 100, MSG_DONTWAIT), first > 0 ? bad - room : good);
    }
    CHECK(write(ends[1], "again", 5) == 5);
    FAILS_WITH(EFAULT, readv(ends[0], &(struct iovec){bad, 5}, 1));
    CHECK(read(ends[0], good, 100) == 5);
}

/* Nothing has touched the stack this far down, not even a call's return address. */
static void fresh_stack(void) {
    begin(SOCK_STREAM);
    char here, *far = &here - SIZE;
    CHECK(write(ends[1], "x", 1) == 1 && read(ends[0], far, SIZE / 2) == 1 && *far == 'x');
}

static void one_set_twice(void) {
    begin(SOCK_STREAM);
    fd_set set = {0};
    FD_SET(ends[0], &set);
    CHECK(syscall(SYS_select, ends[0] + 1, &set, &set, NULL, NULL) == 1 && FD_ISSET(ends[0], &set));
}

int main(int argc, char **argv) {
    CASE(devices);
    CASE(waits_for_all);
    CASE(messages);
    CASE(sends_a_file);
    CASE(timeouts);
    CASE(bad_buffers);
    CASE(fresh_stack);
    CASE(one_set_twice);
}
