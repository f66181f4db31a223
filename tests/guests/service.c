/* Makes an orphan and sees it reaped, leaves a helper running, and ends on SIGTERM. */
#include "guest.h"

static void on_term(int signal, siginfo_t *info, void *context) {
    SAY("stopping");
    _exit(5);
}

int main(void) {
    int ends[2];
    pid_t orphan, child;
    CHECK(pipe(ends) == 0);
    if ((child = fork()) == 0) {
        if ((orphan = fork()) == 0)
            usleep(20000);
        else
            CHECK(write(ends[1], &orphan, sizeof orphan) == sizeof orphan);
        _exit(0);
    }
    CHECK(read(ends[0], &orphan, sizeof orphan) == sizeof orphan && status_of(child) == 0);
    /* A zombie can still be signalled. */
    while (kill(orphan, 0) == 0)
        usleep(5000);

    if (fork() != 0) {
        handle(SIGTERM, on_term, 0);
        SAY("ready, under %d", getppid());
    }
    for (;;)
        pause();
}
