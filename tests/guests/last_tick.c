/* Once a fast timer has been stopped, no tick of it arrives, so its handler can go. */
#include "guest.h"
#include <sys/time.h>

static volatile int ticks;

static void on_tick(int signal, siginfo_t *info, void *context) {
    ticks++;
}

int main(void) {
    for (int round = 0; round < 3; round++) {
        ticks = 0;
        handle(SIGALRM, on_tick, 0);
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL) == 0);
        while (ticks < 3) {}
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
        signal(SIGALRM, SIG_DFL);
        for (volatile int lap = 0; lap < 5000000; lap++) {}
    }
    SAY("survived");
}
