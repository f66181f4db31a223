/* One of everything that a timeline shows, and a thread whose name is markup. */
#include "guest.h"

static volatile int stop;

static void end_spinning(int signal, siginfo_t *info, void *context) { stop = 1; }

static void *spin(void *unused) {
    pthread_setname_np(pthread_self(), "</script><b>\"&");
    stop = 0;
    while (!stop) {}
    return NULL;
}

int main(void) {
    handle(SIGUSR1, end_spinning, 0);
    stop = 1;
    pthread_t thread = start_thread(spin, NULL);
    while (stop)
        usleep(1000);
    usleep(100000);
    raise(SIGUSR1);
    join_thread(thread);
}
