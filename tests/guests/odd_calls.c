/* Calls of kinds that have broken recorders. */
#include "cases.h"
#include <linux/futex.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <termios.h>

enum { HUGE = 50 << 20 };

static void null_path(void) {
    for (int round = 0; round < 3; round++)
        FAILS_WITH(EFAULT, syscall(SYS_openat, AT_FDCWD, NULL, round == 2 ? O_TRUNC : 0));
}

static void *idle(void *unused) { return pause(), NULL; }

static void huge_read(void) {
    int fds[2];
    char *buffer = malloc(HUGE), kilobyte[1024] = "little";
    CHECK(pipe(fds) == 0);
    for (int threads = 1; threads < 4; threads++, start_thread(idle, NULL)) {
        CHECK(write(fds[1], kilobyte, 1024) == 1024);
        CHECK(read(fds[0], buffer, HUGE) == 1024);
        SAY("%s", buffer);
    }
}

static void *drain(void *fd) {
    static char buffer[1 << 16];
    long total = 0;
    for (long count; (count = recv(*(int *)fd, buffer, sizeof buffer, 0)) > 0;)
        total += count;
    return (void *)total;
}

static void drained_send(void) {
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    pthread_t sibling = start_thread(drain, pair + 1);
    for (int round = 0; round < 2; round++)
        SAY("sent %zd", send(pair[0], calloc(4, 1 << 20), 4 << 20, 0));
    close(pair[0]);
    SAY("received %ld", (long)join_thread(sibling));
}

static int words[2];

static void *wait_on_first(void *unused) { return (void *)syscall(SYS_futex, words, FUTEX_WAIT_PRIVATE, 0, NULL); }

static void requeues(void) {
    int operations[] = {FUTEX_REQUEUE_PRIVATE, FUTEX_CMP_REQUEUE_PRIVATE};
    for (int index = 0; index < 2; index++) {
        pthread_t waiters[] = {start_thread(wait_on_first, NULL), start_thread(wait_on_first, NULL)};
        for (int moved = 0; moved < 2; usleep(1000))
            moved += syscall(SYS_futex, words, operations[index], 0, 9, words + 1, 0);
        CHECK(syscall(SYS_futex, words, FUTEX_WAKE_PRIVATE, 9) == 0);
        SAY("woke %ld", syscall(SYS_futex, words + 1, FUTEX_WAKE_PRIVATE, 9));
        CHECK(!join_thread(waiters[0]) && !join_thread(waiters[1]));
    }
}

static void terminal(void) {
    int master = posix_openpt(O_RDWR | O_NOCTTY), waiting;
    CHECK(master >= 0 && grantpt(master) == 0 && unlockpt(master) == 0 && setsid() > 0);
    signal(SIGHUP, SIG_IGN);
    signal(SIGINT, SIG_DFL);
    int slave = open(ptsname(master), O_RDWR);
    struct termios modes;
    struct winsize size = {24, 100};
    CHECK(isatty(slave) && tcgetpgrp(slave) == getpid() && tcgetsid(slave) == getpid());
    CHECK(ioctl(master, TIOCSWINSZ, &size) == 0 && tcgetattr(slave, &modes) == 0);
    modes.c_lflag &= ~ECHO, size.ws_col = 0;
    CHECK(tcsetattr(slave, TCSAFLUSH, &modes) == 0 && ioctl(slave, TIOCGWINSZ, &size) == 0);
    char line[16] = {0};
    CHECK(write(master, "tyx\177ped\n", 8) == 8 && read(slave, line, 3) == 3);
    CHECK(ioctl(slave, FIONREAD, &waiting) == 0 && tcdrain(slave) == 0);
    SAY("%s and %d more, %d columns, flags %x", line, waiting, size.ws_col, modes.c_lflag);
    CHECK(write(master, &modes.c_cc[VINTR], 1) == 1);
    pause();
}

/* Run only by name. */
static void unknowns(void) {
    for (int round = 0; round < 3; round++) {
        FAILS_WITH(ENOSYS, syscall(999));
        /* EPIOCGPARAMS, which the table lacks, as do kernels before 6.9. */
        long parameters = -1;
        int result = ioctl(epoll_create1(0), _IOR(0x8a, 2, long), &parameters);
        SAY("ioctl: %d %ld", result, parameters);
    }
}

int main(int argc, char **argv) {
    CASE(null_path);
    CASE(huge_read);
    CASE(drained_send);
    CASE(requeues);
    CASE(terminal);
    if (argc > 1)
        CASE(unknowns);
}
