/* laps LOOP INTERRUPTER: an endless loop with no syscall, and something that looks at it now and
   then. What that sees is printed, so a replay that stops in the wrong lap prints something else. */
#include "guest.h"
#include <sys/time.h>
#include <ucontext.h>

enum { LOOKS = 6, BUFFER = 1 << 20 };

/* Shared, so that another process can look too. */
static volatile struct {
    uint64_t laps;
    unsigned char buffer[BUFFER];
} *state;
static volatile uint64_t private_laps;

static void in_a_register(void) {
    __asm__ volatile("1: inc %%r9; jmp 1b" ::: "r9");
}

static void in_a_vector(void) {
    __asm__ volatile("pcmpeqd %%xmm0, %%xmm0; 1: psubq %%xmm0, %%xmm9; jmp 1b" ::: "xmm0", "xmm9");
}

static void in_memory(void) {
    __asm__ volatile("1: incq %0; jmp 1b" : "+m"(private_laps));
}

static void behind_a_pointer(void) {
    __asm__ volatile("1: mov %0, %%rax; incq (%%rax); xor %%eax, %%eax; jmp 1b" ::"m"(state) : "rax");
}

static void not_at_all(void) {
    __asm__ volatile("1: pause; jmp 1b");
}

static void in_long_strings(void) {
    for (;;) {
        volatile unsigned char *to = state->buffer;
        size_t count = BUFFER;
        __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(++state->laps) : "memory");
    }
}

static void run_generated(const unsigned char *code, size_t length) {
    void *page = map(PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    CHECK(mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    ((void (*)(volatile void *))memcpy(page, code, length))(state);
}

static void in_generated_code(void) {
    /* 1: incq (%rdi); jmp 1b */
    const unsigned char code[] = {0x48, 0xff, 0x07, 0xeb, 0xfb};
    run_generated(code, sizeof code);
}

static void in_code_that_rewrites_itself(void) {
    const unsigned char code[] = {
        0xb9, 0x00, 0x00, 0x01, 0x00,       /* 1: mov $0x10000, %ecx */
        0x48, 0x83, 0x07, 0x01,             /* 2: addq $1, (%rdi) */
        0xff, 0xc9, 0x75, 0xf8,             /*    dec %ecx; jnz 2b */
        0xfe, 0x05, 0xf5, 0xff, 0xff, 0xff, /*    incb 2b+3(%rip) */
        0xeb, 0xeb,                         /*    jmp 1b */
    };
    run_generated(code, sizeof code);
}

#define LOOP(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} loops[] = {
    LOOP(in_a_register),   LOOP(in_a_vector),       LOOP(in_memory),
    LOOP(behind_a_pointer), LOOP(not_at_all),       LOOP(in_long_strings),
    LOOP(in_generated_code), LOOP(in_code_that_rewrites_itself),
};

static void *run_loop(void *name) {
    for (size_t index = 0; index < sizeof loops / sizeof *loops; index++)
        if (strcmp(loops[index].name, name) == 0)
            loops[index].run();
    exit(98);
}

static void look(void) {
    SAY("%lu %lu %d", state->laps, private_laps, state->buffer[BUFFER / 2]);
}

static void on_timer(int signal, siginfo_t *info, void *context) {
    static int looks;
    mcontext_t *at = &((ucontext_t *)context)->uc_mcontext;
    SAY("%llx %lld %u", at->gregs[REG_RIP], at->gregs[REG_R9], at->fpregs->_xmm[9].element[0]);
    look();
    if (++looks == LOOKS)
        _exit(0);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 2000}, NULL);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    char *loop = arguments[1], *interrupter = arguments[2];
    state = map(sizeof *state, MAP_SHARED | MAP_ANONYMOUS, -1);
    pid_t child = 0;
    if (strcmp(interrupter, "timer") == 0) {
        handle(SIGALRM, on_timer, 0);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 2000}, NULL);
        run_loop(loop);
    } else if (strcmp(interrupter, "thread") == 0) {
        start_thread(run_loop, loop);
    } else if ((child = fork()) == 0) {
        run_loop(loop);
    }
    for (int looks = 0; looks < LOOKS; looks++) {
        usleep(2000);
        look();
    }
    if (child)
        CHECK(kill(child, SIGKILL) == 0 && status_of(child) == 128 + SIGKILL);
}
