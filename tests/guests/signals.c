/* Signals that arrive at syscalls: sent, unblocked, interrupting, restarting and fatal. */
#include "guest.h"
#include <poll.h>
#include <sys/time.h>

static volatile int handled, value;
static int ends[2];

static void count(int signal, siginfo_t *info, void *context) {
    handled++;
    value = info->si_value.sival_int;
}

static void feed(int signal, siginfo_t *info, void *context) {
    if (++handled == 3)
        CHECK(write(ends[1], "x", 1) == 1);
}

static void tick_every(int microseconds) {
    struct timeval period = {0, microseconds};
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL) == 0);
}

static void *wait_for_signal(void *mask) {
    FAILS_WITH(EINTR, sigsuspend(mask));
    return NULL;
}

int main(void) {
    handle(SIGUSR1, count, 0);
    CHECK(sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = 42}) == 0);
    SAY("sent: %d, with %d", handled, value);

    sigset_t blocked, open;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    CHECK(sigprocmask(SIG_BLOCK, &blocked, &open) == 0 && raise(SIGUSR1) == 0);
    SAY("blocked: %d", handled);
    FAILS_WITH(EINTR, ppoll(NULL, 0, NULL, &open));
    SAY("under a temporary mask: %d", handled);

    pthread_t thread = start_thread(wait_for_signal, &open);
    CHECK(pthread_kill(thread, SIGUSR1) == 0);
    join_thread(thread);
    SAY("in another thread: %d", handled);

    char byte;
    struct timespec left;
    CHECK(pipe(ends) == 0);
    handle(SIGALRM, count, 0);
    tick_every(10000);
    for (int lap = 0; lap < 3; lap++)
        FAILS_WITH(EINTR, read(ends[0], &byte, 1));
    FAILS_WITH(EINTR, nanosleep(&(struct timespec){.tv_sec = 1050}, &left));
    SAY("interrupted with %ld hundred seconds left", left.tv_sec / 100);

    tick_every(0);
    handled = 0;
    handle(SIGALRM, feed, SA_RESTART);
    tick_every(10000);
    CHECK(read(ends[0], &byte, 1) == 1);
    tick_every(0);
    SAY("restarted, and read %c", byte);

    close(ends[0]);
    return write(ends[1], "x", 1);
}
