/* Children that end interrupt a wait, which the kernel restarts. Then a handler interrupts another. */
#include "guest.h"
#include <poll.h>

static void on_alarm(int signal, siginfo_t *info, void *context) {}

int main(void) {
    for (int child = 1; child <= 3; child++)
        if (fork() == 0)
            _exit(usleep(40000 * child));
    poll(NULL, 0, 200);
    handle(SIGALRM, on_alarm, 0);
    ualarm(20000, 20000);
    FAILS_WITH(EINTR, poll(NULL, 0, -1));
    _exit(0);
}
