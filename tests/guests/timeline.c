/* A short run with every sort of moment in it, to be stepped through from `begin` to its crash.
   With -DLIBRARY=N, it is one of the libraries that the run loads in turn. */
#ifdef LIBRARY
void in_library(void (*add)(long *, long), long *counter) {
    for (int lap = 0; lap < 3; lap++)
        add(counter, LIBRARY);
}
#else
#include "guest.h"
#include <dlfcn.h>
#include <semaphore.h>
#include <x86intrin.h>

enum { WORKERS = 2, TURNS = 3 };

struct {
    long counters[8];
    char buffer[304];
} watched;

/* Only the first instructions of these touch `watched`, at their first argument. */
long load(long *from);
void store(long *to, long value), add(long *to, long amount);
void fill(char *to, long, long, size_t length);
__asm__(".text; load: mov (%rdi), %rax; ret; store: mov %rsi, (%rdi); ret;"
        "add: add %rsi, (%rdi); ret; fill: rep stosb; ret");

static sem_t may_go[WORKERS], is_parked;
static volatile int spinning, finished;
static char *guarded;
static pthread_t spinner;
static int ends[2];

__attribute__((noinline)) static void begin(void) {
    __asm__ volatile("");
}

/* The loader runs too many instructions to step through, so its work lies between these two. */
void enter_loader(void), leave_loader(void);
__asm__(".text; enter_loader: ret; leave_loader: ret");

static void use_library(const char *path) {
    static void *library;
    enter_loader();
    if (library)
        dlclose(library);
    library = dlopen(path, RTLD_NOW);
    void (*function)(void *, long *) = dlsym(library, "in_library");
    leave_loader();
    function(add, &watched.counters[1]);
}

/* The instructions of the two versions start at different places. */
static void use_generated_code(void) {
    static const char versions[2][12] = {
        "\x48\xb8\x11\x11\x11\x11\x11\x11\x11\x11\xff\xe2", /* movabs $…, %rax; jmp *%rdx */
        "\x90\x90\x31\xc0\x90\xff\xc0\x90\x90\x90\xff\xe2", /* nop, xor and inc; jmp *%rdx */
    };
    char *code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int round = 0; round < 4; round++) {
        memcpy(code, versions[round % 2], sizeof *versions);
        ((void (*)(long *, long, void *))code)(&watched.counters[0], round, add);
    }
    munmap(code, PAGE);
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    add(&watched.counters[2], 1);
    if (signal == SIGSEGV)
        CHECK(mprotect(guarded, PAGE, PROT_READ | PROT_WRITE) == 0);
}

static void take_turn(long index, int turn) {
    for (int lap = 0; lap < 12; lap++)
        add(&watched.counters[index], lap + load(&watched.counters[4 + lap % 4]));
    for (int call = 0; call < 4; call++) {
        char byte;
        CHECK(write(ends[1], &call, 1) == 1 && read(ends[0], &byte, 1) == 1);
        /* Some of these leave the value as it was. */
        store(&watched.counters[4 + call], byte * turn);
    }
    fill(watched.buffer + 100 * turn, 0, 0, 1 + __rdtsc() % 100);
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
    /* It finds that thread between two instructions. */
    if (index == 0)
        pthread_kill(spinner, SIGUSR2);
    finished++;
    for (;;)
        pause();
}

int main(void) {
    SAY("%p %p %p %p %p %p %p %p", begin, &watched, load, store, add, fill, enter_loader, leave_loader);
    spinner = pthread_self();
    handle(SIGUSR2, on_signal, 0);
    handle(SIGUSR1, on_signal, 0);
    handle(SIGSEGV, on_signal, SA_RESETHAND);
    guarded = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pipe(ends) == 0);
    for (long index = 0; index < WORKERS; index++) {
        start_thread(work, (void *)index);
        sem_wait(&is_parked);
    }
    begin();
    use_library("./1.so");
    use_generated_code();
    use_library("./2.so");
    *(volatile char *)guarded = 1;
    sem_post(&may_go[0]);
    /* Only preemption ends this. */
    spinning = 1;
    while (finished < WORKERS)
        ;
    add(&watched.counters[3], 1);
    return *(volatile int *)NULL;
}
#endif
