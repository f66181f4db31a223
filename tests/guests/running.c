/* Programs to attach to. Each says "ready", runs until the file `stop` exists, and checks itself. */
#include "guest.h"
#include "filter.h"
#include <linux/futex.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/rseq.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <x86intrin.h>

static volatile int stopping;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void await_file(const char *name) {
    while (access(name, F_OK) != 0)
        usleep(5000);
}

static void run_until_stopped(void) {
    SAY("ready");
    await_file("stop");
    stopping = 1;
}

static void block(int signal) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, signal);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
}

/* ---- Racing threads, timers, signals, children and every kind of input. */

static volatile uint64_t racy, ticks, locked;
static volatile int queued, received;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int channel[2];

static void on_tick(int signal, siginfo_t *info, void *context) { ticks += 1 + (racy & 1); }

static void on_queued(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_code == SI_QUEUE && info->si_value.sival_int == received++);
}

static void *count(void *unused) {
    uint64_t laps = 0;
    for (; !stopping; laps++) {
        for (int i = 0; i < 20000; i++)
            racy++;
        pthread_mutex_lock(&lock);
        locked++;
        pthread_mutex_unlock(&lock);
        usleep(300);
    }
    return (void *)laps;
}

__attribute__((target("rdrnd"))) static void *read_inputs(void *has_rdrand) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (double last = 0; !stopping; usleep(1000)) {
        for (int i = 0; i < 300; i++) {
            double time = now();
            CHECK(time >= last);
            last = time;
        }
        unsigned long long random = 0;
        if (has_rdrand)
            _rdrand64_step(&random);
        for (int i = 0; i < 300; i++)
            racy += __rdtsc();
        racy += random + sched_getcpu();
    }
    return NULL;
}

static void *echo(void *unused) {
    for (uint64_t expected = 0, got; read(channel[0], &got, 8) == 8; expected++)
        CHECK(got == expected);
    return NULL;
}

static void *nothing(void *argument) { return argument; }

static void *stir(void *unused) {
    for (uint64_t lap = 0; !stopping; lap++) {
        CHECK(write(channel[1], &lap, 8) == 8);
        CHECK(pthread_sigqueue(pthread_self(), SIGRTMIN, (union sigval){.sival_int = queued++}) == 0);
        CHECK(join_thread(start_thread(nothing, &lap)) == &lap);
        if (lap % 8 == 0) {
            pid_t child = lap % 16 ? fork() : vfork();
            if (child == 0 && (lap % 32 < 16 || execl("/bin/true", "true", NULL)))
                _exit(0);
            CHECK(status_of(child) == 0);
            SAY("%lx %lx %g", racy, ticks, lap == 64 ? cbrt(racy) : 0);
        }
        usleep(3000);
    }
    return NULL;
}

static void race(void) {
    handle(SIGALRM, on_tick, SA_RESTART);
    handle(SIGRTMIN, on_queued, SA_RESTART);
    CHECK(pipe(channel) == 0 && setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL) == 0);
    pthread_t counters[] = {start_thread(count, NULL), start_thread(count, NULL)};
    block(SIGALRM);
    pthread_t reader = start_thread(read_inputs, (void *)(long)__builtin_cpu_supports("rdrnd"));
    pthread_t echoer = start_thread(echo, NULL), stirrer = start_thread(stir, NULL);
    run_until_stopped();
    uint64_t laps = (uint64_t)join_thread(counters[0]) + (uint64_t)join_thread(counters[1]);
    join_thread(reader), join_thread(stirrer), close(channel[1]), join_thread(echoer);
    CHECK(laps == locked && received == queued && ticks != 0);
}

/* ---- Calls that last across attaches. Each has to end as it would natively. */

enum { SECONDS = 3, BYTES = 1 << 20 };
static const char *const WAITS[] = {"epoll_wait", "poll", "nanosleep", "sleep in place", "futex", "sigtimedwait", "recv", "read"};

static void *wait_for(void *which) {
    struct timespec time = {SECONDS}, left;
    struct epoll_event event;
    int pair[2], word = 0;
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGUSR2);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    CHECK(setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){SECONDS}, sizeof(struct timeval)) == 0);
    struct pollfd polled = {pair[0], POLLIN};
    double began = now();
    switch ((long)which) {
    case 0: {
        /* The kernel keeps every register of an argument. */
        register long timeout asm("r10") = SECONDS * 1000;
        long result = SYS_epoll_wait, epoll = epoll_create(1);
        asm volatile("mov %[time], %%r10; syscall" : "+a"(result), "=&r"(timeout) : "D"(epoll), "S"(&event), "d"(1), [time] "i"(SECONDS * 1000) : "rcx", "r11", "memory");
        CHECK(result == 0 && timeout == SECONDS * 1000);
        break;
    }
    case 1: CHECK(poll(&polled, 1, SECONDS * 1000) == 0); break;
    case 2: CHECK(nanosleep(&time, &left) == 0); break;
    case 3: CHECK(nanosleep(&time, &time) == 0); break;
    case 4: FAILS_WITH(ETIMEDOUT, syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &time)); break;
    case 5: FAILS_WITH(EAGAIN, sigtimedwait(&set, NULL, &time)); break;
    case 6: FAILS_WITH(EAGAIN, recv(pair[0], &word, 1, 0)); break;
    case 7: FAILS_WITH(EAGAIN, read(pair[0], &word, 1)); break;
    }
    SAY("%s took %.0f ms", WAITS[(long)which], (now() - began) * 1000);
    return NULL;
}

static unsigned char pattern[BYTES];

static void *send_all(void *fd) {
    struct iovec parts[] = {{pattern, BYTES / 2}, {NULL, 0}, {pattern + BYTES / 2, 7}, {pattern + BYTES / 2 + 7, BYTES / 2 - 7}};
    CHECK(write((long)fd, pattern, BYTES) == BYTES && writev((long)fd, parts, 4) == BYTES);
    return NULL;
}

static void *receive_all(void *fd) {
    static unsigned char got[2 * BYTES];
    CHECK(recv((long)fd, got, sizeof got, MSG_WAITALL) == sizeof got);
    CHECK(memcmp(got, pattern, BYTES) == 0 && memcmp(got + BYTES, pattern, BYTES) == 0);
    return NULL;
}

static void *suspend(void *unused) {
    sigset_t none;
    sigemptyset(&none);
    FAILS_WITH(EINTR, sigsuspend(&none));
    CHECK(ticks != 0);
    return NULL;
}

static void waits(void) {
    enum { COUNT = sizeof WAITS / sizeof *WAITS, STEPS = 64 };
    pthread_t threads[COUNT];
    int in[2], out[2];
    handle(SIGUSR1, on_tick, SA_RESTART);
    block(SIGUSR1), block(SIGUSR2);
    for (int i = 0; i < BYTES; i++)
        pattern[i] = i * 7 + i / 251;
    CHECK(pipe(in) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, out) == 0);
    for (long i = 0; i < COUNT; i++)
        threads[i] = start_thread(wait_for, (void *)i);
    pthread_t sender = start_thread(send_all, (void *)(long)in[1]), receiver = start_thread(receive_all, (void *)(long)out[0]);
    pthread_t suspended = start_thread(suspend, NULL);
    usleep(800000);
    SAY("ready");
    for (int step = 0; step < STEPS; step++, usleep(30000)) {
        char part[2 * BYTES / STEPS];
        for (size_t done = 0; done < sizeof part;) {
            ssize_t length = read(in[0], part + done, sizeof part - done);
            CHECK(length > 0);
            done += length;
        }
        CHECK(write(out[1], part, sizeof part) == sizeof part);
    }
    for (int i = 0; i < COUNT; i++)
        join_thread(threads[i]);
    pthread_kill(suspended, SIGUSR1);
    join_thread(sender), join_thread(receiver), join_thread(suspended);
}

/* ---- Critical sections, which no other thread may come between. */

static volatile uint64_t per_core[4096];

static struct rseq *own_rseq(void) { return (struct rseq *)((char *)__builtin_thread_pointer() + __rseq_offset); }

static void *add_per_core(void *unused) {
    uint64_t added = 0;
    for (struct rseq *area = own_rseq(); !stopping; added += 1) {
    again:;
        unsigned core = *(volatile unsigned *)&area->cpu_id_start;
        asm goto(".pushsection .data; .balign 32; 9: .long 0, 0; .quad 1f, 2f - 1f, 3f; .popsection;"
                 "lea 9b(%%rip), %%rax; mov %%rax, 8(%[area]);"
                 "1: cmp %[core], 4(%[area]); jne 3f; mov (%[word]), %%rax; mov $2000, %%ecx; 4: dec %%ecx; jnz 4b;"
                 "inc %%rax; mov %%rax, (%[word]); 2: jmp 5f; .long %c[signature]; 3: jmp %l[again]; 5:"
                 : : [area] "r"(area), [core] "r"(core), [word] "r"(&per_core[core]), [signature] "i"(RSEQ_SIG)
                 : "rax", "rcx", "memory", "cc" : again);
    }
    return (void *)added;
}

static void sections(void) {
    if (__rseq_size == 0)
        return run_until_stopped();
    pthread_t first = start_thread(add_per_core, NULL), second = start_thread(add_per_core, NULL);
    SAY("ready");
    await_file("go");
    pthread_t late = start_thread(add_per_core, NULL);
    run_until_stopped();
    uint64_t sum = (uint64_t)join_thread(first) + (uint64_t)join_thread(second) + (uint64_t)join_thread(late);
    for (int core = 0; core < 4096; core++)
        sum -= per_core[core];
    CHECK(sum == 0);
    FAILS_WITH(EBUSY, syscall(SYS_rseq, own_rseq(), 32, 0, RSEQ_SIG));
}

/* ---- The rest. */

static void *idle(void *unused) {
    while (!stopping)
        usleep(2000), now();
    return NULL;
}

static void with_a_thread(void) {
    handle(SIGSEGV, on_tick, 0), handle(SIGSYS, on_tick, 0);
    block(SIGSYS);
    pthread_t thread = start_thread(idle, NULL);
    run_until_stopped();
    join_thread(thread);
    int mode;
    CHECK(prctl(PR_GET_TSC, &mode) == 0 && mode == PR_TSC_ENABLE);
}

/* Restricts itself while it is recorded. */
static void confine(void) {
    SAY("ready");
    await_file("go");
    CHECK(INSTALL(0, LOAD(NUMBER), IF(SYS_getppid, 1), FAIL(EPERM), IF(SYS_munmap, 1), GIVE(SECCOMP_RET_KILL_PROCESS), ALLOW) == 0);
    CHECK(prctl(PR_SET_DUMPABLE, 0) == 0);
    SAY("confined");
    await_file("stop");
    FAILS_WITH(EPERM, syscall(SYS_getppid));
    CHECK(prctl(PR_GET_DUMPABLE) == 0);
}

/* Processes that count together in shared memory. */
static void family(void) {
    volatile uint64_t *counts = map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    pid_t child = fork();
    if (child != 0)
        SAY("ready");
    for (; access("stop", F_OK) != 0; usleep(2000)) {
        __atomic_add_fetch(counts, 1, __ATOMIC_SEQ_CST);
        SAY("%d sees %lu", child != 0, ++counts[1 + (child != 0)] + counts[0]);
    }
    if (child == 0)
        _exit(0);
    CHECK(status_of(child) == 0 && counts[0] == counts[1] + counts[2]);
}

static struct { long numbers[4]; int *pointer; } table = {.pointer = channel};

// cppcheck-suppress arrayIndexOutOfBounds
__attribute__((noinline)) static void overflow(int index) { table.numbers[index] = 42; }

static void crash(void) {
    SAY("ready");
    await_file("go");
    for (int index = 0; index <= 4; index++)
        overflow(index), usleep(20000);
    *table.pointer = 1;
}

static void *outlive_leader(void *unused) {
    usleep(50000);
    run_until_stopped();
    SAY("done");
    return NULL;
}

/* Sets a ring up while it is recorded, and has to get the kernel's own. */
static void late_call(void) {
    SAY("ready");
    await_file("go");
    unsigned long context = 0;
    CHECK(syscall(SYS_io_setup, 1, &context) == 0 || errno == ENOSYS);
    char status[PAGE] = "";
    CHECK(read(open("/proc/self/status", O_RDONLY), status, PAGE - 1) > 0 && strstr(status, "TracerPid:\t0\n"));
}

static void prepare(const char *kind) {
    static char selector, parameters[120];
    int is_ready = 1;
    if (!strcmp(kind, "dispatch"))
        is_ready = prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, &selector) == 0;
    else if (!strcmp(kind, "ring"))
        is_ready = syscall(SYS_io_uring_setup, 4, parameters) >= 0;
    else if (!strcmp(kind, "undumpable"))
        CHECK(prctl(PR_SET_DUMPABLE, 0) == 0);
    else if (!strcmp(kind, "deadly-filter"))
        CHECK(INSTALL(0, LOAD(NUMBER), IF(SYS_prctl, 1), GIVE(SECCOMP_RET_KILL_PROCESS), ALLOW) == 0);
    else
        CHECK(INSTALL(0, LOAD(NUMBER), IF(-1, 1), GIVE(SECCOMP_RET_KILL_PROCESS), IF(SYS_userfaultfd, 1),
                      GIVE(SECCOMP_RET_KILL_PROCESS), IF(SYS_getppid, 1), FAIL(EPERM), ALLOW) == 0);
    SAY(is_ready ? "ready" : "ready, but lacking it");
    for (; access("stop", F_OK) != 0; usleep(5000))
        CHECK((syscall(SYS_getppid) == -1) == !strcmp(kind, "filter"));
}

int main(int argc, char **argv) {
    /* Under Yama, Backspin is no ancestor of this. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    const struct { const char *name; void (*run)(void); } kinds[] = {
        {"race", race}, {"waits", waits}, {"sections", sections}, {"thread", with_a_thread}, {"confine", confine},
        {"family", family}, {"crash", crash}, {"late-call", late_call},
    };
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (!strcmp(argv[1], kinds[i].name))
            return kinds[i].run(), SAY("done"), 0;
    if (!strcmp(argv[1], "leaderless"))
        start_thread(outlive_leader, NULL), pthread_exit(NULL);
    prepare(argv[1]);
    SAY("done");
}
