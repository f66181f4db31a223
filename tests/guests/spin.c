/* A thread that makes no syscall until another has run, and then a loop that a timer ends. */
#include "guest.h"
#include <sys/time.h>

static volatile int released;

static void *release(void *unused) {
    usleep(1000);
    released = 1;
    return NULL;
}

static void on_timer(int signal, siginfo_t *info, void *context) {
    released = 1;
}

static void spin(void) {
    unsigned long laps = 0;
    while (!released)
        laps++;
    released = 0;
    SAY("%lu laps", laps);
}

int main(void) {
    pthread_t thread = start_thread(release, NULL);
    spin();
    join_thread(thread);
    handle(SIGALRM, on_timer, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 5000}, NULL);
    spin();
}
