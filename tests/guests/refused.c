/* Makes calls that `refusing` refuses, among threads and signals, and keeps its own SIGSYS. */
#include "guest.h"
#include <sys/prctl.h>
#include <sys/time.h>

static volatile int caught;

static void count(int signal, siginfo_t *info, void *context) { caught += signal == SIGSYS; }

static void *try_calls(void *unused) {
    for (int round = 0; round < 100; round++) {
        FAILS_WITH(EPERM, unshare(CLONE_FS));
        FAILS_WITH(EDOM, syscall(SYS_umask, 0123));
        CHECK(syscall(SYS_umask, 022) >= 0);
    }
    return NULL;
}

int main(void) {
    handle(SIGSYS, count, 0);
    handle(SIGALRM, count, SA_RESTART);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
    sigset_t set, old;
    sigemptyset(&set);
    sigaddset(&set, SIGSYS);
    sigprocmask(SIG_BLOCK, &set, NULL);
    pthread_t thread = start_thread(try_calls, NULL);
    try_calls(NULL);
    join_thread(thread);
    raise(SIGSYS);
    CHECK(getppid() > 0 && !caught);
    sigprocmask(SIG_UNBLOCK, &set, &old);
    CHECK(sigismember(&old, SIGSYS) && caught);

    pid_t child = fork();
    if (child == 0)
        _exit(try_calls(NULL) != NULL);
    signal(SIGALRM, SIG_IGN);
    SAY("child: %d, SIGSYS: %d, mode: %d", status_of(child), caught, prctl(PR_GET_SECCOMP));
}
