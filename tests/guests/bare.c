/* The program of the stored trace. It has no libc, so that the trace is small: it takes input from
 * the kernel and the CPU, handles a signal, forks, and is interrupted between syscalls. */
#include <asm/unistd.h>

static long call(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
    return number;
}

static void say(char label, unsigned long value) {
    char line[19] = {label, ' ', [18] = '\n'};
    for (int digit = 17; digit >= 2; digit--, value >>= 4)
        line[digit] = "0123456789abcdef"[value & 15];
    call(__NR_write, 1, (long)line, sizeof line, 0);
}

static volatile int signalled;
static void on_signal(int signal) { signalled = signal; }
void restore(void);
__asm__("restore: mov $15, %eax; syscall");

__attribute__((force_align_arg_pointer)) void _start(void) {
    enum { SIGALRM = 14, SA_RESTORER = 0x4000000 };
    unsigned long random = 0, laps = 0;
    for (int round = 0; round < 3; round++) {
        call(__NR_getrandom, (long)&random, sizeof random, 0, 0);
        say('r', random);
    }
    say('t', __builtin_ia32_rdtsc());

    long action[] = {(long)on_signal, SA_RESTORER, (long)restore, 0}, timer[] = {0, 0, 0, 1000};
    call(__NR_rt_sigaction, SIGALRM, (long)action, 0, 8);
    call(__NR_setitimer, 0, (long)timer, 0, 0);
    while (!signalled)
        laps++;
    say('l', laps);

    int status = 0;
    if (call(__NR_fork, 0, 0, 0, 0) == 0)
        call(__NR_exit, 7, 0, 0, 0);
    call(__NR_wait4, -1, (long)&status, 0, 0);
    say('s', status);
    call(__NR_exit, 0, 0, 0, 0);
}
