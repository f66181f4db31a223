/* Shows what a program can tell of the processes around it. The first argument names a case. */
#include "guest.h"
#include <sys/prctl.h>
#include <sys/signalfd.h>

static char **rest;
static volatile unsigned long laps;

static void alone(void) {
    sigset_t pending;
    int is_subreaper;
    FAILS_WITH(ECHILD, waitpid(-1, NULL, WNOHANG | __WALL));
    CHECK(sigpending(&pending) == 0 && !sigismember(&pending, SIGCHLD));
    CHECK(prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) == 0);
    SAY("%d %d %d %d", getpid(), getppid(), getpgrp(), is_subreaper);
}

static void as_subreaper(void) {
    sigset_t child;
    sigemptyset(&child), sigaddset(&child, SIGCHLD);
    CHECK(sigprocmask(SIG_BLOCK, &child, NULL) == 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    CHECK(execvp(rest[0], rest));
}

/* Prints each signal with its value, until SIGRTMAX, which is taken after all others. */
static void listen_to_signals(void) {
    sigset_t all;
    struct signalfd_siginfo info;
    sigfillset(&all);
    CHECK(sigprocmask(SIG_BLOCK, &all, NULL) == 0);
    int fd = signalfd(-1, &all, 0);
    SAY("ready");
    while (read(fd, &info, sizeof info) == sizeof info && (int)info.ssi_signo != SIGRTMAX)
        SAY("%d:%d", info.ssi_signo, info.ssi_int);
}

static void queue_signals(void) {
    for (int value = 1; value <= 3; value++)
        CHECK(sigqueue(atoi(rest[0]), 40, (union sigval){value}) == 0);
    CHECK(kill(atoi(rest[0]), SIGRTMAX) == 0);
}

__attribute__((noinline)) static void *livelock(void *unused) {
    for (;;)
        laps++;
}

static void spin(void) {
    SAY("ready");
    livelock(NULL);
}

static void spin_in_a_thread(void) {
    SAY("ready");
    join_thread(start_thread(livelock, NULL));
}

static void await_foreground(int terminal, pid_t group) {
    while (tcgetpgrp(terminal) != group)
        usleep(1000);
}

static void read_twice(void) {
    char line[8];
    for (int turn = 0; turn < 2; turn++)
        CHECK(read(0, line, sizeof line) == 2), SAY("read %c", line[0]), kill(0, turn ? 0 : SIGTSTP);
}

/* Runs a job on a terminal as a shell does, and brings it back when it stops. */
static void shell(void) {
    int master = posix_openpt(O_RDWR | O_NOCTTY), status;
    pid_t job = fork();
    if (job != 0)
        exit(status_of(job));
    CHECK(unlockpt(master) == 0 && setsid() > 0);
    int terminal = open(ptsname(master), O_RDWR);
    signal(SIGTTOU, SIG_IGN);
    alarm(100);
    if ((job = fork()) == 0) {
        CHECK(setpgid(0, 0) == 0 && tcsetpgrp(terminal, getpid()) == 0 && dup2(terminal, 0) == 0);
        signal(SIGTTOU, SIG_DFL);
        CHECK(execvp(rest[0], rest));
    }
    CHECK(write(master, "a\n", 2) == 2 && waitpid(job, &status, WUNTRACED) == job);
    CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == SIGTSTP);
    await_foreground(terminal, job);
    SAY("stopped");
    CHECK(kill(-job, SIGCONT) == 0 && write(master, "b\n", 2) == 2);
    CHECK(waitpid(job, &status, WUNTRACED) == job && status == 0);
}

int main(int count, char **arguments) {
    rest = arguments + 2;
#define CASE(name) if (strcmp(arguments[1], #name) == 0) return name(), 0
    CASE(alone);
    CASE(as_subreaper);
    CASE(listen_to_signals);
    CASE(queue_signals);
    CASE(spin);
    CASE(spin_in_a_thread);
    CASE(read_twice);
    CASE(shell);
    return 98;
}
