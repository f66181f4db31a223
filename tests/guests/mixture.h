/* The parts of generated programs. All that a thread sees goes into its sum, which it prints. */
#include "guest.h"
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <x86intrin.h>

static __thread volatile uint64_t sum;
static volatile uint64_t racy[1024], handled, *shared, *mapped;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int file, channel[2];

static void mix(uint64_t value) { sum = (sum ^ value) * 0x9e3779b97f4a7c15 + 1; }

static void on_signal(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    handled += registers[REG_RIP] ^ registers[REG_RAX] ^ racy[0] ^ shared[0] ^ signal;
}

static void on_signal_with_call(int signal, siginfo_t *info, void *context) {
    int saved = errno;
    handled += getppid() + (uintptr_t)&saved;
    errno = saved;
}

static void set_up(int flags, int microseconds) {
    file = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(file >= 0 && ftruncate(file, PAGE) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, channel) == 0);
    shared = map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    mapped = map(PAGE, MAP_SHARED, file);
    handle(SIGALRM, on_signal, flags);
    handle(SIGUSR1, on_signal_with_call, flags);
    handle(SIGRTMIN, on_signal, flags | SA_NODEFER);
    struct timeval period = {0, microseconds};
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL) == 0);
}

static void report(void) {
    char line[64];
    CHECK(write(1, line, sprintf(line, "%016lx %lx\n", sum, handled)) > 0);
}

#define SPIN_IN_REGISTERS(n) { uint64_t x = n; for (long i = 0; i < n * 4000L; i++) x = x * 31 + (x >> 7); mix(x); }
#define SPIN_IN_MEMORY(n) for (long i = 0; i < n * 2000L; i++) racy[n % 1024]++; mix(racy[0]);
#define SPIN_OVER_ARRAY(n) for (long i = 0; i < n * 1500L; i++) racy[i * n % 1024] += i; mix(racy[1]);
#define SPIN_IN_SHARED(n) for (long i = 0; i < n * 1500L; i++) shared[0] += mapped[1]++; mix(shared[0]);
#define SPIN_IN_VECTORS(n) { double x = 0; while (x < n * 1000.0) x += 0.75; mix(x); }
#define SPIN_WITH_CALLS(n) for (long i = 0; i < n * 20L; i++) { char s[32]; mix(sprintf(s, "%lu", racy[2]++)); }
#define STRING(n) { char *p = malloc(n * 8192L), *d = p; long c = n * 8192L; \
    asm volatile("rep stosb" : "+D"(d), "+c"(c) : "a"(n) : "memory"); mix(p[n]); free(p); }
#define SYSCALLS(n) for (int i = 0; i < n / 8; i++) mix(syscall(SYS_gettid) + racy[3]++);
#define CLOCKS(n) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); mix(t.tv_nsec ^ __rdtsc()); }
#define SLEEP(n) { struct timespec left = {}; mix(nanosleep(&(struct timespec){0, n * 2000}, &left)); mix(left.tv_nsec); }
#define YIELD(n) mix(sched_yield());
#define LOCK(n) pthread_mutex_lock(&lock); usleep(n); mix(racy[4]++); pthread_cond_signal(&changed); pthread_mutex_unlock(&lock);
#define WAIT(n) { struct timespec t; clock_gettime(CLOCK_REALTIME, &t); t.tv_nsec = (t.tv_nsec + n * 2000) % 1000000000; \
    pthread_mutex_lock(&lock); mix(pthread_cond_timedwait(&changed, &lock, &t)); pthread_mutex_unlock(&lock); }
#define SEND(n) mix(send(channel[0], (void *)racy, n, 0));
#define RECEIVE(n) { struct pollfd p = {channel[1], POLLIN}; mix(poll(&p, 1, n % 3)); \
    struct iovec v[] = {{(void *)&racy[8], n % 16}, {(void *)&racy[16], n}}; mix(readv(channel[1], v, 2)); mix(racy[16]); }
#define BAD_POINTER(n) mix(pread(file, (void *)(long)n, 8, 0)); mix(errno);
#define WRITE_FILE(n) mix(pwrite(file, (void *)&sum, 8, n % 4 * 8)); mix(mapped[n % 4]);
#define READ_FILE(n) mapped[2] = sum; mix(pread(file, (void *)&racy[32], 32, 0)); mix(racy[33]);
#define MAP(n) { char *p = map(n * PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1); p[n] = 1; p = mremap(p, n * PAGE, 2 * n * PAGE, MREMAP_MAYMOVE); \
    madvise(p, PAGE, n % 2 ? MADV_DONTNEED : MADV_FREE); mprotect(p, PAGE, PROT_READ); mix(p[n] + (uintptr_t)p); munmap(p, 2 * n * PAGE); }
#define MAP_FILE_AGAIN(n) { uint64_t *p = map(PAGE, n % 2 ? MAP_SHARED : MAP_PRIVATE, file); mix(p[1]++); munmap(p, PAGE); }
#define SIGNAL_PROCESS(n) kill(getpid(), n % 2 ? SIGUSR1 : SIGWINCH);
#define SIGNAL_QUEUED(n) sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = n});
#define MASKED(n) { sigset_t all, old; sigfillset(&all); sigprocmask(SIG_BLOCK, &all, &old); raise(SIGUSR1); mix(__rdtsc()); \
    if (n % 2) mix(ppoll(NULL, 0, NULL, &old)); sigprocmask(SIG_SETMASK, &old, NULL); }
#define PRINT(n) report();

static void reap(pid_t child) {
    int status;
    while (waitpid(child, &status, 0) != child)
        CHECK(errno == EINTR);
    mix(status);
}

#define FORK(n) { pid_t c = fork(); if (!c) { kill(getppid(), SIGUSR1); SPIN_IN_SHARED(n) report(); _exit(sum & 7); } SPIN_IN_SHARED(n / 2) reap(c); }
/* It dies with its parent too, which may never get to kill it. */
static pid_t fork_victim(void) {
    pid_t parent = getpid(), child = fork();
    if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
        _exit(0);
    return child;
}

#define FORK_AND_KILL(n) { pid_t c = fork_victim(); while (!c) { shared[1]++; if (n % 2) getppid(); } usleep(n); kill(c, n % 3 ? SIGKILL : SIGTERM); reap(c); mix(shared[1]); }
#define EXEC(n) { pid_t c = vfork(); if (!c) { execl("/bin/echo", "echo", #n, NULL); _exit(1); } reap(c); }
