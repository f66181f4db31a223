/* A signal comes between the test of its flag and the wait for it. */
#include "race.h"

static volatile sig_atomic_t rang;

static void ring(int signal, siginfo_t *info, void *context) { rang = 1; }

int main(void) {
    sigset_t alarm, open;
    sigemptyset(&alarm);
    if (IS_FIXED)
        sigaddset(&alarm, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarm, &open);
    handle(SIGALRM, ring, 0);
    ualarm(20000, 0);
    while (!rang)
        sigsuspend(&open);
}
