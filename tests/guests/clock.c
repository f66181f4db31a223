/* clock READINGS KIND: reads the clock through the vDSO, and checks each reading against the kernel's.
 * Besides, it runs an `rdtsc` that the recorder cannot have seen in a file, in code that is `generated`,
 * `copied`, `moved` or `rewritten`. A `hlt` that only looks like a trapped `rdtsc` has to `fault`. */
#include "guest.h"
#include <setjmp.h>
#include <sys/time.h>

typedef uint64_t reader(void);

reader read_counter;
__asm__(".pushsection .text; .p2align 12; .type read_counter, @function; read_counter: .cfi_startproc\n"
        "rdtsc; shl $32, %rdx; or %rdx, %rax; ret; .cfi_endproc; .size read_counter, . - read_counter\n"
        ".skip 32, 0x90; .p2align 12; .popsection");

static reader *volatile other_code;
static sigjmp_buf after_fault;
static long readings;

static int64_t nanoseconds(struct timespec time) { return time.tv_sec * 1000000000L + time.tv_nsec; }

static int64_t by_syscall(clockid_t clock) {
    struct timespec now;
    CHECK(syscall(SYS_clock_gettime, clock, &now) == 0);
    return nanoseconds(now);
}

static void *read_clocks(void *unused) {
    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_BOOTTIME, CLOCK_THREAD_CPUTIME_ID};
    int64_t sum = 0;
    for (size_t i = 0; i < sizeof clocks / sizeof *clocks; i++) {
        int64_t last = by_syscall(clocks[i]);
        for (long lap = 0; lap < readings; lap++) {
            struct timespec now;
            CHECK(clock_gettime(clocks[i], &now) == 0 && nanoseconds(now) >= last);
            sum += (last = nanoseconds(now)) % 1000;
        }
        CHECK(last <= by_syscall(clocks[i]));
    }
    struct timeval day;
    time_t stored, before = by_syscall(CLOCK_REALTIME_COARSE) / 1000000000, seconds = time(&stored);
    CHECK(gettimeofday(&day, NULL) == 0 && before <= seconds && seconds == stored && seconds <= day.tv_sec);
    CHECK(day.tv_sec * 1000000L + day.tv_usec <= by_syscall(CLOCK_REALTIME) / 1000);
    CHECK(clock_gettime(-1000000, &(struct timespec){}) == -1 && errno == EINVAL);
    return (void *)sum;
}

/* It waits in a fast call while the other thread makes the code. */
static void *run_other_code(void *unused) {
    while (!other_code) usleep(100);
    return (void *)other_code();
}

static void leave(int signal, siginfo_t *info, void *context) { siglongjmp(after_fault, 1); }

static reader *make_code(const char *kind) {
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (strcmp(kind, "moved") == 0)
        return mremap(read_counter, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page);
    if (strcmp(kind, "rewritten") == 0) {
        CHECK(pwrite(open("/proc/self/mem", O_RDWR), "\x0f\x31\xc3", 3, (off_t)read_counter + 16) == 3);
        return (reader *)((char *)read_counter + 16);
    }
    static volatile char written[16] = "\x0f\x31\xc3";
    memcpy(page, strcmp(kind, "copied") == 0 ? (void *)read_counter : (void *)written, sizeof written);
    CHECK(mprotect(page, PAGE, PROT_READ | PROT_EXEC) == 0);
    return page;
}

int main(int argc, char **argv) {
    readings = atol(argv[1]);
    SAY("%p %lx", read_clocks(NULL), read_counter());
    if (strcmp(argv[2], "fault") == 0) {
        handle(SIGSEGV, leave, 0);
        if (sigsetjmp(after_fault, 1) == 0) {
            asm volatile("hlt; xor %%eax, %%eax" ::: "rax", "rdx");
            CHECK(!"the hlt has not faulted");
        }
        return 0;
    }
    pthread_t other = start_thread(run_other_code, NULL);
    usleep(1000);
    other_code = make_code(argv[2]);
    SAY("%p %lx %p", join_thread(other), other_code(), read_clocks(NULL));
}
