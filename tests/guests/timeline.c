/* A short run with every sort of moment in it, to be stepped through from `begin` to its crash. */
#include "guest.h"
#include <semaphore.h>
#include <x86intrin.h>

enum { WORKERS = 2, TURNS = 3 };

/* Every store to these changes them. */
volatile long counters[4];

static sem_t may_go[WORKERS], is_parked;
static volatile int spinning, finished;
static char *guarded;
static int ends[2];

__attribute__((noinline)) static void begin(void) {
    __asm__ volatile("");
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    counters[2]++;
    if (signal == SIGSEGV)
        CHECK(mprotect(guarded, PAGE, PROT_READ | PROT_WRITE) == 0);
}

static void take_turn(long index, int turn) {
    static char buffer[300];
    for (int lap = 0; lap < 30; lap++)
        counters[index] += lap + 1;
    for (int call = 0; call < 4; call++) {
        CHECK(write(ends[1], &call, 1) == 1 && read(ends[0], buffer, 1) == 1);
        counters[3] += 1 + buffer[0];
    }
    void *to = buffer;
    size_t length = sizeof buffer;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(__rdtsc()) : "memory");
    if (turn == index)
        raise(SIGUSR1);
}

static void *work(void *argument) {
    long index = (long)argument;
    sem_post(&is_parked);
    for (int turn = 0; turn < TURNS; turn++) {
        sem_wait(&may_go[index]);
        take_turn(index, turn);
        sem_post(&may_go[1 - index]);
    }
    while (!spinning)
        usleep(1000);
    finished++;
    for (;;)
        pause();
}

int main(void) {
    SAY("%lx %lx", (long)begin, (long)counters);
    handle(SIGUSR1, on_signal, 0);
    handle(SIGSEGV, on_signal, SA_RESETHAND);
    guarded = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pipe(ends) == 0);
    for (long index = 0; index < WORKERS; index++) {
        start_thread(work, (void *)index);
        sem_wait(&is_parked);
    }
    begin();
    *(volatile char *)guarded = 1;
    sem_post(&may_go[0]);
    /* Only preemption ends this. */
    spinning = 1;
    while (finished < WORKERS)
        ;
    counters[3]++;
    return *(volatile int *)NULL;
}
