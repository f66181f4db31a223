/* Every way to make a process, and to learn how it ended. */
#include "guest.h"
#include <linux/sched.h>
#include <spawn.h>

static volatile int mark;

static int cloned(void *status) {
    mark = 3;
    return (long)status;
}

int main(int argc, char **argv, char **environment) {
    if (argc > 1) {
        SAY("started as %s", argv[1]);
        return 7;
    }
    pid_t child = fork();
    if (child == 0)
        _exit(mark = 1);
    int status = status_of(child);
    SAY("fork: status %d, mark %d", status, mark);

    if ((child = vfork()) == 0) {
        mark = 2;
        execl(argv[0], argv[0], "vfork", NULL);
        _exit(1);
    }
    status = status_of(child);
    SAY("vfork: status %d, mark %d", status, mark);

    static char stack[65536] __attribute__((aligned(16)));
    status = status_of(clone(cloned, stack + sizeof stack, CLONE_VM | SIGCHLD, (void *)4));
    SAY("clone: status %d, mark %d", status, mark);

    pid_t stored = 0;
    struct clone_args arguments = {
        .flags = CLONE_PARENT_SETTID, .parent_tid = (long)&stored, .exit_signal = SIGCHLD};
    if ((child = syscall(SYS_clone3, &arguments, sizeof arguments)) == 0)
        _exit(5);
    /* Containers refuse clone3. */
    CHECK(child == -1 ? errno == ENOSYS : stored == child && status_of(child) == 5);

    char *words[] = {argv[0], "posix_spawn", NULL};
    CHECK(posix_spawn(&child, argv[0], NULL, NULL, words, environment) == 0);
    siginfo_t info;
    CHECK(waitid(P_PID, child, &info, WEXITED) == 0 && info.si_pid == child);
    SAY("waitid: code %d, status %d", info.si_code, info.si_status);

    if ((child = fork()) == 0)
        for (;;)
            pause();
    CHECK(kill(child, SIGKILL) == 0);
    SAY("killed: status %d", status_of(child));

    FAILS_WITH(ECHILD, wait(NULL));
    FAILS_WITH(ENOENT, execl("missing", "missing", NULL));
    execl(argv[0], argv[0], "exec", NULL);
}
