/* Reads the time stamp counter in hot loops, and prints what replay must repeat. */
#include "guest.h"
#include <sys/time.h>
#include <x86intrin.h>

static volatile long ticks, done;
static long laps;

/* The instruction is the target of the loop's branch, so nothing before it can take the jump. */
static uint64_t at_head_of_loop(void) {
    uint64_t sum = 0, left = laps;
    asm volatile(".p2align 6\n1: rdtsc; shl $32, %%rdx; or %%rdx, %%rax; add %%rax, %0; dec %1; jnz 1b"
                 : "+r"(sum), "+r"(left) :: "rax", "rdx", "cc");
    return sum;
}

/* Only rax and rdx change, and the flags do not. */
static uint64_t keeping_registers(void) {
    uint64_t sum = 0, last = 0;
    for (long lap = 0; lap < laps; lap++) {
        register long r11 asm("r11") = ~lap, r8 asm("r8") = lap * 3;
        uint64_t low, high, rcx = lap, borrow;
        asm volatile("mov $1, %%eax; cmp $2, %%eax; rdtsc; sbb %[borrow], %[borrow]"
                     : "=&a"(low), "=&d"(high), "+c"(rcx), "+r"(r11), "+r"(r8), [borrow] "=&r"(borrow) :: "cc");
        CHECK(low >> 32 == 0 && high >> 32 == 0 && rcx == lap && r11 == ~lap && r8 == lap * 3 && borrow == -1);
        CHECK((high << 32 | low) + (1L << 30) > last);
        sum += last = high << 32 | low;
    }
    return sum;
}

static uint64_t with_core(void) {
    uint64_t sum = 0, left = laps;
    asm volatile("1: rdtscp; add %%rcx, %0; add %%rax, %0; dec %1; jnz 1b"
                 : "+r"(sum), "+r"(left) :: "rax", "rcx", "rdx", "cc");
    return sum;
}

static void tick(int signal, siginfo_t *info, void *context) { ticks++; }

static void *until_done(void *unused) {
    uint64_t sum = 0;
    while (!done) sum += at_head_of_loop();
    return (void *)sum;
}

int main(int argc, char **argv) {
    laps = atol(argv[1]);
    SAY("%lx", at_head_of_loop());
    SAY("%lx", keeping_registers());
    SAY("%lx", with_core());
    if (argc == 2) return 0;

    /* Neither another thread nor a signal waits for ever for such a loop. */
    pthread_t other = start_thread(until_done, NULL);
    handle(SIGALRM, tick, 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL) == 0);
    while (ticks < 4) at_head_of_loop();
    done = 1;
    SAY("%p", join_thread(other));
}
