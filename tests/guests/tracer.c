/* A tracer and its tracees, in one recording. */
#include "cases.h"
#include <poll.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/user.h>

#define DO(...) CHECK(ptrace(__VA_ARGS__) == 0)
#define TRACED(...) IN_CHILD(DO(PTRACE_TRACEME, 0, 0, 0); raise(SIGSTOP); __VA_ARGS__)
#define EVENT(name) (PTRACE_EVENT_##name << 8 | SIGTRAP)

static volatile long marker = 7, caught;
static struct user_regs_struct registers;

static void stops(pid_t tracee, int code) {
    int status;
    CHECK(waitpid(tracee, &status, __WALL) == tracee);
    if (status != (code << 8 | 0x7f))
        SAY("status %x in place of a stop with %x", status, code), _exit(99);
    DO(PTRACE_GETREGS, tracee, 0, &registers);
}

static void go(int request, pid_t tracee, long signal, int code) {
    DO(request, tracee, 0, signal);
    stops(tracee, code);
}

static int finish(pid_t tracee) {
    DO(PTRACE_CONT, tracee, 0, 0);
    return status_of(tracee);
}

static void on_signal(int signal, siginfo_t *info, void *context) { caught = signal; }

/* The parent spins until its child has changed its memory. */
static void attaching(void) {
    pid_t parent = getpid();
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    pid_t child = IN_CHILD(
        FAILS_WITH(ESRCH, ptrace(PTRACE_CONT, parent, 0, 0)); DO(PTRACE_ATTACH, parent, 0, 0); stops(parent, SIGSTOP);
        FAILS_WITH(EPERM, ptrace(PTRACE_ATTACH, parent, 0, 0)); CHECK(ptrace(PTRACE_PEEKDATA, parent, &marker, 0) == 7);
        DO(PTRACE_POKEDATA, parent, &marker, 8); DO(PTRACE_DETACH, parent, 0, 0); FAILS_WITH(ECHILD, wait(NULL)));
    while (marker != 8) {}
    CHECK(status_of(child) == 0);
}

static void without_the_right(void) {
    pid_t parent = getpid();
    prctl(PR_SET_DUMPABLE, 0);
    if (geteuid() != 0)
        CHECK(status_of(IN_CHILD(FAILS_WITH(EPERM, ptrace(PTRACE_ATTACH, parent, 0, 0)))) == 0);
}

static void changing_calls(void) {
    pid_t child = TRACED(CHECK(syscall(SYS_getuid) == getpid() && syscall(SYS_umask, 0) == 42); _exit(5));
    stops(child, SIGSTOP);
    DO(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXIT);
    for (int changed = 0; changed < 2;) {
        go(PTRACE_SYSCALL, child, 0, SIGTRAP | 0x80);
        long number = registers.orig_rax;
        CHECK(registers.rax == -ENOSYS);
        registers.orig_rax = number == SYS_getuid ? SYS_getpid : number == SYS_umask ? -1 : number;
        changed += registers.orig_rax != number;
        DO(PTRACE_SETREGS, child, 0, &registers);
        go(PTRACE_SYSCALL, child, 0, SIGTRAP | 0x80);
        if (number == SYS_umask)
            DO(PTRACE_POKEUSER, child, offsetof(struct user, regs.rax), 42);
    }
    go(PTRACE_CONT, child, 0, EVENT(EXIT));
    CHECK(finish(child) == 5);
}

static void changing_signals(void) {
    handle(SIGUSR2, on_signal, 0);
    pid_t child = TRACED(raise(SIGWINCH), raise(SIGTERM), raise(SIGUSR1), _exit(caught));
    stops(child, SIGSTOP);
    go(PTRACE_CONT, child, 0, SIGWINCH), go(PTRACE_CONT, child, SIGWINCH, SIGTERM), go(PTRACE_CONT, child, 0, SIGUSR1);
    DO(PTRACE_CONT, child, 0, SIGUSR2);
    CHECK(status_of(child) == SIGUSR2);
}

long stepped(void);
asm(".text; stepped: pushfq; pop %rdx; mov $110, %eax; syscall; rdtsc; xor %ecx, %ecx; rep stosb; ret");

static void stepping(void) {
    stepped();
    pid_t child = TRACED(stepped(), _exit(3));
    stops(child, SIGSTOP);
    long code = ptrace(PTRACE_PEEKTEXT, child, stepped, 0);
    DO(PTRACE_POKETEXT, child, stepped, (code & ~0xffL) | 0xcc);
    go(PTRACE_CONT, child, 0, SIGTRAP);
    CHECK(--registers.rip == (long)stepped);
    DO(PTRACE_POKETEXT, child, stepped, code), DO(PTRACE_SETREGS, child, 0, &registers);
    for (int step = 0; step < 7; step++) {
        go(PTRACE_SINGLESTEP, child, 0, SIGTRAP);
        SAY("at %lld", registers.rip - (long)stepped);
    }
    CHECK(finish(child) == 3);
}

static void called(void) { marker = getppid(), raise(SIGSTOP); }

/* As a debugger calls a function, in a thread that sleeps in a call. */
static void calling(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = TRACED(struct pollfd end = {ends[0], POLLIN};
                         CHECK(poll(&end, 1, 60000) == 1 && end.revents == POLLIN && marker == getppid()));
    stops(child, SIGSTOP);
    do
        DO(PTRACE_CONT, child, 0, 0), usleep(2000), kill(child, SIGSTOP), stops(child, SIGSTOP);
    while (registers.orig_rax != SYS_poll);
    struct user_regs_struct before = registers;
    registers.rip = (long)called, registers.rsp = (registers.rsp - 512) / 16 * 16 + 8, registers.orig_rax = -1;
    DO(PTRACE_SETREGS, child, 0, &registers), go(PTRACE_CONT, child, 0, SIGSTOP);
    DO(PTRACE_SETREGS, child, 0, &before);
    CHECK(write(ends[1], "x", 1) == 1 && finish(child) == 0);
}

static void changing_vectors(void) {
    struct user_fpregs_struct vectors;
    pid_t child = TRACED(int value; asm volatile("pxor %%xmm7, %%xmm7; int3; movd %%xmm7, %0" : "=r"(value) : : "xmm7");
                         _exit(value));
    stops(child, SIGSTOP), go(PTRACE_CONT, child, 0, SIGTRAP);
    for (int round = 0; round < 5; round++) {
        DO(PTRACE_GETFPREGS, child, 0, &vectors);
        vectors.xmm_space[7 * 4]++;
        DO(PTRACE_SETFPREGS, child, 0, &vectors), usleep(4000);
    }
    CHECK(finish(child) == 5);
}

static void watching(void) {
    enum { ADDRESS = offsetof(struct user, u_debugreg[0]), STATUS = ADDRESS + 6 * 8, CONTROL = ADDRESS + 7 * 8 };
    pid_t child = TRACED(for (int lap = 0; lap < 3; lap++) marker = lap, getppid());
    stops(child, SIGSTOP);
    DO(PTRACE_POKEUSER, child, ADDRESS, &marker), DO(PTRACE_POKEUSER, child, CONTROL, 0x90001);
    for (int lap = 0; lap < 3; lap++) {
        go(PTRACE_CONT, child, 0, SIGTRAP);
        CHECK(ptrace(PTRACE_PEEKUSER, child, STATUS, 0) & 1 && ptrace(PTRACE_PEEKDATA, child, &marker, 0) == lap);
        SAY("after the store at %lld", registers.rip - (long)watching);
    }
    CHECK(finish(child) == 0);
}

static void crashing(void) {
    siginfo_t info;
    pid_t child = TRACED(*(volatile char *)8 = 1);
    stops(child, SIGSTOP);
    DO(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACEEXIT);
    go(PTRACE_CONT, child, 0, SIGSEGV), go(PTRACE_CONT, child, 0, SIGSEGV);
    DO(PTRACE_GETSIGINFO, child, 0, &info);
    CHECK(info.si_addr == (void *)8);
    go(PTRACE_CONT, child, SIGSEGV, EVENT(EXIT));
    CHECK(finish(child) == 128 + SIGSEGV);
}

static void seizing(void) {
    siginfo_t info;
    pid_t child = IN_CHILD(for (;;) pause());
    DO(PTRACE_SEIZE, child, 0, 0), DO(PTRACE_INTERRUPT, child, 0, 0);
    CHECK(waitid(P_PID, child, &info, WEXITED | WNOWAIT) == 0 && info.si_code == CLD_TRAPPED);
    stops(child, EVENT(STOP));
    kill(child, SIGSTOP);
    go(PTRACE_CONT, child, 0, SIGSTOP), go(PTRACE_CONT, child, SIGSTOP, PTRACE_EVENT_STOP << 8 | SIGSTOP);
    DO(PTRACE_LISTEN, child, 0, 0), usleep(2000), kill(child, SIGCONT);
    stops(child, EVENT(STOP)), go(PTRACE_CONT, child, 0, SIGCONT);
    kill(child, SIGKILL);
    CHECK(status_of(child) == 128 + SIGKILL);
}

static void following(void) {
    unsigned long grandchild;
    pid_t child = TRACED(IN_CHILD(execlp("false", "false", NULL)));
    stops(child, SIGSTOP);
    DO(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACEFORK | PTRACE_O_TRACEEXEC);
    go(PTRACE_CONT, child, 0, EVENT(FORK));
    DO(PTRACE_GETEVENTMSG, child, 0, &grandchild);
    CHECK(finish(child) == 0);
    stops(grandchild, SIGSTOP), go(PTRACE_CONT, grandchild, 0, EVENT(EXEC));
    CHECK(finish(grandchild) == 1);
    FAILS_WITH(ECHILD, wait(NULL));
}

static void the_tracer_dies(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    for (long options = 0; options <= PTRACE_O_EXITKILL; options += PTRACE_O_EXITKILL)
        status_of(IN_CHILD(pid_t child = TRACED(CHECK(write(ends[1], "x", 1) == 1)); stops(child, SIGSTOP);
                           DO(PTRACE_SETOPTIONS, child, 0, options)));
    close(ends[1]);
    CHECK(read(ends[0], &registers, 1) == 1 && read(ends[0], &registers, 1) == 0);
}

/* The rest run only by name. Here the trace becomes too large while a tracee is held. */
static void outgrowing(void) {
    static char noise[1 << 16];
    pid_t child = TRACED(raise(SIGTERM), _exit(4));
    stops(child, SIGSTOP);
    for (int round = 0; round < 200; round++)
        CHECK(syscall(SYS_getrandom, noise, sizeof noise, 0) > 0), usleep(500);
    go(PTRACE_CONT, child, 0, SIGTERM);
    CHECK(finish(child) == 4);
}

/* The recorder has to go while three tracees are held. */
static void abandoned(void) {
    pid_t stopped = TRACED(_exit(1)), signalled = TRACED(raise(SIGTERM)), guarded = TRACED(_exit(3));
    stops(stopped, SIGSTOP), stops(signalled, SIGSTOP), stops(guarded, SIGSTOP);
    go(PTRACE_CONT, signalled, 0, SIGTERM);
    DO(PTRACE_SETOPTIONS, guarded, 0, PTRACE_O_EXITKILL);
    syscall(SYS_modify_ldt, 0, NULL, 0);
    CHECK(status_of(stopped) == 1 && status_of(signalled) == 128 + SIGTERM && status_of(guarded) == 128 + SIGKILL);
}

int main(int argc, char **argv) {
    CASE(attaching);
    CASE(without_the_right);
    CASE(changing_calls);
    CASE(changing_signals);
    CASE(stepping);
    CASE(calling);
    CASE(changing_vectors);
    CASE(watching);
    CASE(crashing);
    CASE(seizing);
    CASE(following);
    CASE(the_tracer_dies);
    if (argc > 1) {
        CASE(outgrowing);
        CASE(abandoned);
    }
}
