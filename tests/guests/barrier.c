/* barrier ROUNDS KIND: two threads meet again and again at a barrier. They wait with a `pause`, or
 * only `poll`, also beside a large `heap` or a `ticking` timer, or go on
 * in code that they have `copied`. With `scan`, they only seem to wait. */
#include "guest.h"
#include <stdatomic.h>
#include <sys/time.h>

typedef void waiter(atomic_long *word, long wanted);

static atomic_long arrivals;
static long rounds;
static waiter *volatile await;

/* It is in assembly so that its bytes can be copied. */
waiter with_pause;
extern char with_pause_end[];
__asm__(".pushsection .text; with_pause: .cfi_startproc; jmp 2f; 1: pause; 2: cmp %rsi, (%rdi); jl 1b; ret\n"
        ".cfi_endproc; .skip 16, 0x90; with_pause_end: .popsection");

static void with_polling(atomic_long *word, long wanted) {
    while (*word < wanted) {}
}

static void scan(atomic_long *word, long wanted) {
    for (long lap = 0; lap + *word < 100000 + wanted; lap++) {}
}

static void tick(int signal, siginfo_t *info, void *context) {}

static void *meet(void *first) {
    for (long round = (long)first; round < (long)first + rounds; round++) {
        arrivals++;
        await(&arrivals, 2 * round);
    }
    return NULL;
}

static void run(long first) {
    pthread_t other = start_thread(meet, (void *)first);
    meet((void *)first);
    join_thread(other);
}

int main(int argc, char **argv) {
    rounds = atol(argv[1]);
    await = strcmp(argv[2], "poll") == 0 ? with_polling : strcmp(argv[2], "scan") == 0 ? scan : with_pause;
    if (strcmp(argv[2], "heap") == 0)
        memset(map(40 << 20, MAP_PRIVATE | MAP_ANONYMOUS, -1), 1, 40 << 20), await = with_polling;
    if (strcmp(argv[2], "ticking") == 0) {
        handle(SIGALRM, tick, SA_RESTART);
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL) == 0);
    }
    run(1);
    if (strcmp(argv[2], "copied") == 0) {
        void *copy = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(copy != MAP_FAILED);
        await = memcpy(copy, with_pause, with_pause_end - (char *)with_pause);
        long first = rounds + 1;
        rounds = 10;
        run(first);
    }
    SAY("%ld arrivals", arrivals);
}
