/* Signals and thread switches between syscalls, in a program that the software counter can count:
 * it stores to one address before each conditional branch, so it can use no library.
 * Build it with -static -nostdlib -fno-stack-protector. */
__asm__(".irp condition, e, ne, s, ns, a, ae, b, be, g, ge, l, le, c, nc, na, nb\n"
        ".macro j\\condition target\n"
        "    movabs %al, 0x552000000000\n"
        "    {disp32} j\\condition \\target\n"
        ".endm\n"
        ".endr");

#include "guest.h"
#include <sys/time.h>

enum { ROUNDS = 6, LONG_STRETCH = 1500, TURNS = 6, RESTORER = 0x04000000 };

volatile long laps, ticks, laps_at_tick, turn, laps_before_last_loop;
static char stack[1 << 16] __attribute__((aligned(16)));

/* The recorder's jump replaces the last `mov`, and so never parts a store from its branch. */
static long call(long number, long a, long b, long c, long d) {
    __asm__ volatile("mov %4, %%r10; xor %%r9d, %%r9d; mov $-1, %%r8; syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(d)
                     : "rcx", "r8", "r9", "r10", "r11", "memory");
    return number;
}

static void say(unsigned long number) {
    char text[21], *start = text + 20;
    *start = '\n';
    do
        *--start = '0' + number % 10;
    while (number /= 10);
    call(SYS_write, 1, (long)start, text + 21 - start, 0);
}

static void tick_in(long microseconds) {
    struct itimerval timer = {.it_value = {microseconds / 1000000, microseconds % 1000000}};
    call(SYS_setitimer, ITIMER_REAL, (long)&timer, 0, 0);
}

__attribute__((noinline)) void on_tick(void) {
    if (turn == TURNS && laps == laps_before_last_loop)
        return tick_in(4000);
    laps_at_tick = laps;
    ticks++;
    say(laps_at_tick);
    if (turn == TURNS)
        call(SYS_exit_group, 0, 0, 0, 0);
}

void return_from_handler(void);
__asm__("return_from_handler: mov $15, %eax; syscall");

static void work(int count) {
    while (count--)
        laps++;
}

/* Each kind of stop event begins a stretch, with branches on both sides of it. */
static void take_ticks(void) {
    long longest = 0;
    for (int round = 0; round < ROUNDS || longest < LONG_STRETCH; round++) {
        long seen = ticks;
        tick_in(4000 * (round + 1));
        for (int repeat = 0; repeat < 3; repeat++) {
            work(10);
            if (round % 3 == 0)
                call(SYS_getppid, 0, 0, 0, 0);
            else if (round % 3 == 1)
                __builtin_ia32_rdtsc();
        }
        long before = laps;
        /* Only memory tells these laps apart. */
        __asm__ volatile("1: incq laps(%%rip); cmp %0, ticks(%%rip)\n je 1b"
                         :
                         : "r"(seen)
                         : "memory");
        if (laps_at_tick - before > longest)
            longest = laps_at_tick - before;
    }
}

__attribute__((noinline)) void take_turn(long laps_seen) {
    say(laps_seen);
    turn++;
}

static void take_turns(long first) {
    for (long mine = first; mine < TURNS; mine += 2) {
        while (turn != mine)
            laps++;
        take_turn(laps);
    }
}

void other_thread(void) {
    take_turns(1);
    call(SYS_exit, 0, 0, 0, 0);
}

static void start_other_thread(void) {
    long number = SYS_clone, flags = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD | CLONE_FILES;
    __asm__ volatile("syscall; test %%eax, %%eax\n jne 1f\n call other_thread; 1:"
                     : "+a"(number)
                     : "D"(flags), "S"(stack + sizeof stack)
                     : "rcx", "r11", "memory");
}

__attribute__((force_align_arg_pointer)) void _start(void) {
    long flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    call(SYS_mmap, 0x552000000000, PAGE, PROT_READ | PROT_WRITE, flags);
    long action[] = {(long)on_tick, RESTORER, (long)return_from_handler, 0};
    call(SYS_rt_sigaction, SIGALRM, (long)action, 0, 8);
    take_ticks();

    if (call(SYS_fork, 0, 0, 0, 0) == 0) {
        take_ticks();
        call(SYS_exit, 0, 0, 0, 0);
    }
    call(SYS_wait4, -1, 0, 0, 0);

    start_other_thread();
    take_turns(0);
    while (turn != TURNS)
        laps++;

    /* No count tells these laps apart. */
    laps_before_last_loop = laps;
    tick_in(4000);
    __asm__ volatile("1: incq laps(%rip); jmp 1b");
}
