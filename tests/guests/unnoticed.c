/* Places where the recorder's own signals, pinning and patches could show. */
#include "cases.h"
#include <dlfcn.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <x86intrin.h>

static volatile int ticks;

static void on_tick(int signal, siginfo_t *info, void *context) { ticks++; }

static void no_room_for_signals(void) {
    CHECK(setrlimit(RLIMIT_SIGPENDING, &(struct rlimit){0, 0}) == 0);
    handle(SIGALRM, on_tick, 0);
    ualarm(5000, 0);
    while (!ticks) {}
}

static void forged_fault(void) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGFPE), sigprocmask(SIG_BLOCK, &set, NULL);
    siginfo_t info = {.si_signo = SIGFPE, .si_code = FPE_INTDIV};
    CHECK(syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), SIGFPE, &info) == 0);
    CHECK(__rdtsc() != 0);
    execl("./unnoticed", "unnoticed", "still_pending", NULL);
}

static void still_pending(void) {
    sigset_t set;
    siginfo_t info;
    sigemptyset(&set), sigaddset(&set, SIGFPE);
    CHECK(sigtimedwait(&set, &info, &(struct timespec){0}) == SIGFPE && info.si_code == FPE_INTDIV);
}

static void *take_ticks(void *signals) {
    sigprocmask(SIG_UNBLOCK, signals, NULL);
    for (;;)
        pause();
}

/* One thread takes the ticks, while the other stops the timer and removes the handler. */
static void late_ticks(void) {
    static sigset_t set;
    sigaddset(&set, SIGRTMIN), sigprocmask(SIG_BLOCK, &set, NULL);
    start_thread(take_ticks, &set);
    for (int round = 0; round < 150; round++) {
        timer_t timer;
        struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN};
        handle(SIGRTMIN, on_tick, 0);
        CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
        CHECK(timer_settime(timer, 0, &(struct itimerspec){{0}, {0, 1 + round * 400}}, NULL) == 0);
        sched_yield();
        CHECK(timer_delete(timer) == 0);
        signal(SIGRTMIN, SIG_DFL);
        usleep(200);
    }
}

static void a_running_timer_kills(void) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    handle(SIGUSR1, on_tick, 0);
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){0}, NULL) == 0);
    signal(SIGUSR1, SIG_DFL);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){{0}, {0, 1000}}, NULL) == 0);
    sleep(2);
}

static void clone3_errors(void) {
    for (size_t size = 0; size < 3 * PAGE; size = size * 100 + 64)
        SAY("%d", syscall(435, 8, size) == -1 ? errno : 0);
}

static void *run_on(void *core) {
    cpu_set_t one = {0};
    CPU_SET((long)core, &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0 && sched_getcpu() == (long)core);
    return NULL;
}

static void chosen_cores(void) {
    cpu_set_t all;
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0);
    for (long core = 0, tried = 0; core < CPU_SETSIZE && tried < 4; core++)
        if (CPU_ISSET(core, &all))
            join_thread(start_thread(run_on, (void *)core)), tried++;
}

static void dumpable(void) {
    SAY("%d", prctl(PR_GET_DUMPABLE));
    for (int wanted = 0; wanted < 2; wanted++)
        CHECK(prctl(PR_SET_DUMPABLE, wanted) == 0 && prctl(PR_GET_DUMPABLE) == wanted);
    setuid(65534);
    SAY("%d", prctl(PR_GET_DUMPABLE));
}

static void robust_unlock(void) {
    void *vdso = dlopen("linux-vdso.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int (*unlock)(int *, int, uint64_t *) = dlsym(vdso, "__vdso_futex_robust_list64_try_unlock");
    int word = 5;
    uint64_t pending = 1;
    if (unlock)
        CHECK(unlock(&word, 6, &pending) == 5 && unlock(&word, 5, &pending) == 5 && !word && !pending);
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "still_pending") == 0)
        return still_pending(), 0;
    CASE(no_room_for_signals);
    CASE(forged_fault);
    CASE(a_running_timer_kills);
    CASE(clone3_errors);
    CASE(chosen_cores);
    CASE(dumpable);
    CASE(robust_unlock);
    if (argc > 1)
        CASE(late_ticks);
}
