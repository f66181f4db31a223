/* Ends the trace with `modify_ldt`, and then does what the tracer that stays could get in the way of. */
#include "cases.h"
#include "filter.h"

#include <elf.h>
#include <sched.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/user.h>

#define DO(...) CHECK(ptrace(__VA_ARGS__) == 0)

static volatile long marker = 7, ticks;
static volatile struct {
    pid_t tids[2];
    char *stacks[2];
    long laps;
} *shared;
static int ends[2];

static void end_the_trace(void) { syscall(SYS_modify_ldt, 1, NULL, 0); }

/* The first waits in a call that it has made before, and so on the fast path. The second computes. */
static void *work(void *index) {
    char byte;
    while (!index && read(ends[0], &byte, 1) == 1 && byte != '!') shared->stacks[0] = &byte, shared->tids[0] = gettid();
    if (index) shared->stacks[1] = &byte, shared->tids[1] = gettid();
    while (index && marker) shared->laps++;
    return NULL;
}

static void attach(pid_t tid) {
    int status;
    DO(PTRACE_ATTACH, tid, 0, 0);
    CHECK(waitpid(tid, &status, __WALL) == tid && WIFSTOPPED(status) && WSTOPSIG(status) == SIGSTOP);
}

static void inspect(int index) {
    struct user_regs_struct first, second;
    struct user_fpregs_struct vectors;
    struct iovec room = {&second, 2 * sizeof second};
    pid_t tid = shared->tids[index];
    attach(tid);
    FAILS_WITH(EPERM, ptrace(PTRACE_ATTACH, tid, 0, 0));
    DO(PTRACE_GETREGS, tid, 0, &first), DO(PTRACE_GETREGSET, tid, NT_PRSTATUS, &room), DO(PTRACE_GETFPREGS, tid, 0, &vectors);
    CHECK(room.iov_len == sizeof first && memcmp(&first, &second, sizeof first) == 0 && vectors.mxcsr == 0x1f80);
    CHECK(labs(shared->stacks[index] - (char *)first.rsp) < PAGE && ptrace(PTRACE_PEEKDATA, tid, &marker, 0) == 7);
}

static void await_progress(void) {
    for (long before = shared->laps; shared->laps == before;) usleep(200);
}

/* As a crash reporter does. The second one dies without detaching. */
static void inspected(void) {
    shared = map(PAGE, SHARED, -1);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    CHECK(pipe(ends) == 0 && write(ends[1], "..", 2) == 2);
    pthread_t threads[] = {start_thread(work, NULL), start_thread(work, (void *)1)};
    while (!shared->tids[0] || !shared->tids[1]) usleep(1000);
    end_the_trace();
    for (int round = 0; round < 2; round++) {
        CHECK(0 == status_of(IN_CHILD(
            inspect(0), inspect(1);
            long laps = shared->laps;
            usleep(3000);
            CHECK(shared->laps == laps);
            if (round == 0) DO(PTRACE_DETACH, shared->tids[0], 0, 0), DO(PTRACE_DETACH, shared->tids[1], 0, 0), await_progress())));
        await_progress();
    }
    CHECK(write(ends[1], "!", 1) == 1);
    marker = 0;
    join_thread(threads[0]), join_thread(threads[1]);
}

static void inspected_in_a_namespace(void) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWPID) == 0) CHECK(status_of(IN_CHILD(inspected())) == 0);
}

/* A process has no rights over those of the user namespace above its own. The supervisor has. */
static void inspected_without_the_right(void) {
    pid_t parent = getpid();
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    end_the_trace();
    CHECK(0 == status_of(IN_CHILD(if (unshare(CLONE_NEWUSER) == 0) FAILS_WITH(EPERM, ptrace(PTRACE_ATTACH, parent, 0, 0)))));
}

/* It has waited before, so that site would make no stop any more. */
static void target_dies(void) {
    siginfo_t info;
    for (int twice = 0; twice < 2; twice++) status_of(IN_CHILD());
    end_the_trace();
    pid_t child = IN_CHILD(for (;;) pause());
    attach(child);
    DO(PTRACE_DETACH, child, 0, 0), DO(PTRACE_ATTACH, child, 0, 0);
    CHECK(waitid(P_PID, child, &info, WSTOPPED) == 0 && info.si_code == CLD_TRAPPED && info.si_status == SIGSTOP);
    CHECK(kill(child, SIGKILL) == 0 && status_of(child) == 128 + SIGKILL);
}

static void emulate(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(info->si_call_addr == (void *)registers[REG_RIP] && registers[REG_RAX] == SYS_umask);
    registers[REG_RAX] = 5;
}

/* As a browser's child does, whose sites were rerouted in the process that it was forked from. */
static void late_sandbox(void) {
    handle(SIGSYS, emulate, 0);
    umask(0), umask(0);
    end_the_trace();
    CHECK(0 == status_of(IN_CHILD(
        CHECK(INSTALL(0, LOAD(NUMBER), IF(SYS_umask, 1), GIVE(SECCOMP_RET_TRAP), ALLOW) == 0 && umask(0) == 5))));
}

static void *await_byte(void *unused) {
    CHECK(read(ends[0], &(char){0}, 1) == 1);
    return NULL;
}

/* The filter also reaches a thread that has been asleep since the trace ended, and has yet to be released. */
static void late_filter_for_all(void) {
    CHECK(pipe(ends) == 0);
    pthread_t sleeper = start_thread(await_byte, NULL);
    usleep(20000);
    syscall(SYS_getpid), syscall(SYS_getpid);
    end_the_trace();
    usleep(20000), getsid(0);
    CHECK(INSTALL(SECCOMP_FILTER_FLAG_TSYNC, LOAD(NUMBER), IF(SYS_prctl, 1), GIVE(SECCOMP_RET_KILL_PROCESS), ALLOW) == 0);
    CHECK(write(ends[1], "", 1) == 1);
    join_thread(sleeper);
}

/* With no tracer, the recorder's filter would fail every call of that child's. */
static void untraced_child(void) {
    syscall(SYS_getpid), syscall(SYS_getpid);
    end_the_trace();
    getsid(0);
    pid_t child = syscall(SYS_clone, CLONE_UNTRACED | SIGCHLD, 0, 0, 0, 0);
    if (child == 0) syscall(SYS_exit_group, getpgid(0) < 0);
    CHECK(status_of(child) == 0);
}

static void count(int signal, siginfo_t *info, void *context) { ticks++; }

/* The ticks come faster than any tracer can pass them on. */
static void fast_timer(void) {
    sigset_t mask;
    handle(SIGALRM, count, SA_RESTART);
    CHECK(sigprocmask(SIG_BLOCK, NULL, &mask) == 0);
    end_the_trace();
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20}, {0, 20}}, NULL) == 0);
    for (int call = 0; call < 300 || ticks < 50; call++)
        CHECK(sigprocmask(SIG_BLOCK, NULL, &mask) == 0 && !sigismember(&mask, SIGALRM));
    for (long before = ticks; ticks < before + 20;) {}
    for (volatile long lap = 0; lap < 1000000; lap++) {}
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){}, NULL) == 0);
}

int main(int argc, char **argv) {
    CASE(inspected);
    CASE(inspected_in_a_namespace);
    CASE(inspected_without_the_right);
    CASE(target_dies);
    CASE(late_sandbox);
    CASE(late_filter_for_all);
    CASE(untraced_child);
    CASE(fast_timer);
}
