/* What handlers see and do. The argument names the case. */
#include "guest.h"
#include <poll.h>
#include <setjmp.h>
#include <sys/signalfd.h>
#include <sys/time.h>
#include <ucontext.h>
#include <x86intrin.h>

static volatile long seen, order[8], laps;
static sigjmp_buf escape;
static char alternate[1 << 16];

static void use_alternate_stack(void) {
    CHECK(sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL) == 0);
}

static void mask(int how, int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK(sigprocmask(how, &set, NULL) == 0);
}

static void tick_every(int timer, int microseconds) {
    struct timeval period = {0, microseconds};
    CHECK(setitimer(timer, &(struct itimerval){period, period}, NULL) == 0);
}

static void count(int signal, siginfo_t *info, void *context) { seen++; }

static void note_value(int signal, siginfo_t *info, void *context) {
    order[seen++] = info->si_value.sival_int;
}

static void jump_out(int signal, siginfo_t *info, void *context) {
    char local;
    seen = &local >= alternate && &local < alternate + sizeof alternate;
    siglongjmp(escape, signal);
}

static void queues(void) {
    handle(SIGRTMIN, note_value, 0);
    handle(SIGRTMIN + 1, note_value, 0);
    sigset_t both, open;
    sigemptyset(&both);
    sigaddset(&both, SIGRTMIN);
    sigaddset(&both, SIGRTMIN + 1);
    sigprocmask(SIG_BLOCK, &both, &open);
    for (int value = 0; value < 6; value++)
        CHECK(sigqueue(getpid(), SIGRTMIN + value % 2, (union sigval){.sival_int = value}) == 0);
    sigprocmask(SIG_SETMASK, &open, NULL);
    for (int index = 0; index < seen; index++)
        SAY("value %ld", order[index]);
}

static void check_order(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_value.sival_int == seen++ && info->si_code == SI_QUEUE);
}

static void queue_into_a_loop(void) {
    handle(SIGRTMIN, check_order, 0);
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        for (int value = 0; value < 40; value++, usleep(value % 4 * 300))
            CHECK(sigqueue(parent, SIGRTMIN, (union sigval){.sival_int = value}) == 0);
        _exit(0);
    }
    while (seen < 40)
        laps++;
    SAY("%ld in order; sender %d", seen, status_of(child));
}

static void timers(void) {
    int kinds[][2] = {{ITIMER_REAL, SIGALRM}, {ITIMER_VIRTUAL, SIGVTALRM}, {ITIMER_PROF, SIGPROF}};
    for (int kind = 0; kind < 3; kind++) {
        seen = 0;
        handle(kinds[kind][1], count, 0);
        tick_every(kinds[kind][0], 1000);
        while (seen < 3)
            laps++;
        tick_every(kinds[kind][0], 0);
        SAY("timer %d", kind);
    }
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_int = 7};
    seen = 0;
    handle(SIGUSR1, note_value, 0);
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 2000000}, NULL) == 0);
    while (!seen)
        laps++;
    SAY("POSIX timer with %ld", order[0]);
}

static void timer_faster_than_its_handler(void) {
    handle(SIGALRM, count, SA_RESTART);
    tick_every(ITIMER_REAL, 50);
    for (int call = 0; call < 3000 || seen < 5; call++)
        CHECK(getppid() > 0);
    for (laps = 0; laps < 3000000; laps++) {}
    tick_every(ITIMER_REAL, 0);
    SAY("finished");
}

static void dawdle_once(int signal, siginfo_t *info, void *context) {
    if (seen++ == 0) usleep(3000);
}

/* Ticks wait for the program to get on, while it makes calls that must not show that. */
static void calls_under_late_ticks(int microseconds) {
    int ends[2];
    sigset_t mask;
    handle(SIGALRM, dawdle_once, SA_RESTART);
    CHECK(pipe(ends) == 0);
    tick_every(ITIMER_REAL, microseconds);
    for (long lap = 0, word; lap < 100000 || seen < 3; lap++) {
        CHECK(write(ends[1], &lap, 8) == 8 && read(ends[0], &word, 8) == 8 && word == lap);
        if (lap % 5000 == 0)
            CHECK(sigprocmask(SIG_BLOCK, NULL, &mask) == 0 && !sigismember(&mask, SIGALRM));
    }
    /* A tick ends a wait on the fast path, too. */
    handle(SIGALRM, dawdle_once, 0);
    for (int lap = 0; lap < 10; lap++) FAILS_WITH(EINTR, read(ends[0], &mask, 1));
    tick_every(ITIMER_REAL, 0);
    SAY("finished");
}

static void one_late_tick(void) { calls_under_late_ticks(1000); }

static void every_tick_late(void) { calls_under_late_ticks(20); }

/* The recorder's interrupts keep coming just as the thread meets one of the recorder's traps. */
static void traps_under_a_timer(void) {
    static char buffer[1 << 18];
    handle(SIGALRM, count, 0);
    tick_every(ITIMER_REAL, 300);
    while (seen < 100) {
        void *to = buffer;
        long length = rand() % sizeof buffer;
        asm volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(0) : "memory");
        if (rand() % 32 == 0)
            laps = __rdtsc();
    }
    tick_every(ITIMER_REAL, 0);
    SAY("finished");
}

static void *nap_often(void *unused) {
    for (int lap = 0; lap < 500; lap++)
        CHECK(poll(NULL, 0, 1) == 0 || errno == EINTR);
    return NULL;
}

/* A tick wakes one thread and goes to another, so waits are restarted, with handlers in between. */
static void waits_under_a_timer(void) {
    handle(SIGALRM, count, 0);
    tick_every(ITIMER_REAL, 100);
    pthread_t others[] = {start_thread(nap_often, NULL), start_thread(nap_often, NULL)};
    for (int other = 0; other < 2; other++)
        join_thread(others[other]);
    tick_every(ITIMER_REAL, 0);
    SAY("finished");
}

static void *sleep_for_ever(void *unused) {
    for (;;)
        pause();
}

/* The other thread takes the ticks, and has to wait for its turn to handle them. */
static void timer_stopped_by_another_thread(void) {
    start_thread(sleep_for_ever, NULL);
    mask(SIG_BLOCK, SIGALRM);
    for (int lap = 0; lap < 20; lap++) {
        sigset_t pending;
        handle(SIGALRM, count, 0);
        tick_every(ITIMER_REAL, 100);
        for (laps = 0; laps < 200000; laps++) {}
        tick_every(ITIMER_REAL, 0);
        while (sigpending(&pending) == 0 && sigismember(&pending, SIGALRM)) {}
        signal(SIGALRM, SIG_DFL);
        usleep(1000);
    }
    SAY("finished");
}

static void signal_descriptor(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR2);
    mask(SIG_BLOCK, SIGUSR2);
    int fd = signalfd(-1, &set, 0);
    struct signalfd_siginfo info;
    CHECK(sigqueue(getpid(), SIGUSR2, (union sigval){.sival_int = 9}) == 0);
    CHECK(read(fd, &info, sizeof info) == sizeof info && info.ssi_pid == getpid());
    SAY("read %d with %d", info.ssi_signo, info.ssi_int);
    CHECK(raise(SIGUSR2) == 0);
    SAY("waited for %d", sigwaitinfo(&set, NULL));
}

static void end_the_loop(int signal, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    registers->gregs[REG_R13] = 5;
    registers->fpregs->_xmm[3].element[0] = 6;
}

static void edited_context(void) {
    long general, vector;
    handle(SIGALRM, end_the_loop, 0);
    tick_every(ITIMER_REAL, 3000);
    asm volatile("pcmpeqd %%xmm3, %%xmm3; xor %%r13d, %%r13d; 1: test %%r13, %%r13; jz 1b;"
                 "mov %%r13, %0; movd %%xmm3, %k1"
                 : "=r"(general), "=r"(vector) : : "r13", "xmm3", "cc");
    tick_every(ITIMER_REAL, 0);
    SAY("%ld and %ld", general, vector);
}

static long recurse(volatile char *above) {
    volatile char frame[512] = {*above};
    return laps < 0 ? 0 : recurse(frame) + frame[0];
}

static void jumping_out(void) {
    handle(SIGALRM, jump_out, 0);
    if (!sigsetjmp(escape, 1))
        for (ualarm(2000, 0);;)
            laps++;
    SAY("left a loop");
    if (!sigsetjmp(escape, 1))
        ualarm(2000, 0), sleep(100);
    SAY("left a sleep");
    use_alternate_stack();
    handle(SIGSEGV, jump_out, SA_ONSTACK);
    if (!sigsetjmp(escape, 1))
        recurse("");
    SAY("left an overflow; on the alternate stack: %ld", seen);
}

static void fault_again(int signal, siginfo_t *info, void *context) {
    SAY("in the handler");
    *(volatile int *)16 = 0;
}

static void fault_in_handler(void) {
    handle(SIGSEGV, fault_again, 0);
    *(volatile int *)8 = 0;
}

static void bad_stack(void) {
    use_alternate_stack();
    handle(SIGSEGV, jump_out, SA_ONSTACK);
    handle(SIGILL, jump_out, 0);
    int signal = sigsetjmp(escape, 1);
    if (!signal)
        asm volatile("mov $64, %rsp; ud2");
    SAY("handled %d", signal);
}

static void trap_to_group(void) {
    handle(SIGTRAP, count, 0);
    CHECK(kill(0, SIGTRAP) == 0);
    usleep(100000);
    asm volatile("int3");
    SAY("handled %ld", seen);
}

static void traps_with_sigsegv_blocked(void) {
    handle(SIGSEGV, jump_out, 0);
    for (int lap = 0; lap < 2; lap++) {
        mask(SIG_BLOCK, SIGSEGV);
        laps = __rdtsc();
        FAILS_WITH(EFAULT, syscall(SYS_writev, 1, 8, 1));
        sigset_t now;
        sigprocmask(SIG_BLOCK, NULL, &now);
        SAY("still blocked: %d", sigismember(&now, SIGSEGV));
        mask(SIG_UNBLOCK, SIGSEGV);
        if (!sigsetjmp(escape, 1))
            *(volatile int *)8 = 0;
    }
    signal(SIGSEGV, SIG_IGN);
    laps = __rdtsc();
    SAY("still ignored: %d", raise(SIGSEGV) == 0);
}

static void clean_up(int *kind) { SAY("unwound %d", *kind); }

static void *until_cancelled(void *argument) {
    int kind __attribute__((cleanup(clean_up))) = (long)argument, ends[2];
    CHECK(pipe(ends) == 0 && write(ends[1], "ab", 2) == 2);
    for (char byte;; seen++)
        kind == 0 ? read(ends[0], &byte, 1) : usleep(seen < 2 ? 1 : 900000);
}

static void *spin_until_cancelled(void *argument) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    for (seen = 2;;)
        laps++;
}

static void cancellation(void) {
    for (long kind = 0; kind < 3; kind++) {
        seen = 0;
        pthread_t thread = start_thread(kind < 2 ? until_cancelled : spin_until_cancelled, (void *)kind);
        while (seen < 2)
            usleep(1000);
        usleep(5000);
        CHECK(pthread_cancel(thread) == 0 && join_thread(thread) == PTHREAD_CANCELED);
    }
}

int main(int count, char **arguments) {
#define CASE(name) if (strcmp(arguments[1], #name) == 0) return name(), 0
    CASE(queues);
    CASE(queue_into_a_loop);
    CASE(timers);
    CASE(timer_faster_than_its_handler);
    CASE(one_late_tick);
    CASE(every_tick_late);
    CASE(traps_under_a_timer);
    CASE(waits_under_a_timer);
    CASE(timer_stopped_by_another_thread);
    CASE(signal_descriptor);
    CASE(edited_context);
    CASE(jumping_out);
    CASE(fault_in_handler);
    CASE(bad_stack);
    CASE(trap_to_group);
    CASE(traps_with_sigsegv_blocked);
    CASE(cancellation);
    return 98;
}
