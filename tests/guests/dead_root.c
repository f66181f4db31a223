/* Takes for its root a dead process's folder in /proc, as Firefox's sandbox does. Every path then
 * fails with ESRCH. */
#include "guest.h"

static void *nothing(void *unused) { return NULL; }

int main(void) {
    if (unshare(CLONE_NEWUSER) != 0)
        return SAY("no namespaces"), 0;
    pid_t helper = fork();
    if (helper == 0)
        pause(), _exit(0);
    char path[40];
    snprintf(path, sizeof path, "/proc/%d/fdinfo", helper);
    CHECK(chroot(path) == 0 && chdir("/") == 0);
    CHECK(kill(helper, SIGKILL) == 0 && waitpid(helper, NULL, 0) == helper);
    SAY("%d", open("/proc", O_RDONLY) < 0 ? errno : 0);
    join_thread(start_thread(nothing, NULL));
    pid_t child = fork();
    if (child == 0)
        _exit(7);
    SAY("%d", status_of(child));
}
