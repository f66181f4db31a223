// A service with all that a snapshot has to hold. It prints a line for each round, until the file
// `stop` exists or the milliseconds given are over. Once the file `corrupt` exists, it makes a store
// that it dies of at its end.
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define HEAP (2 << 20)

static int value = 1;
int *volatile pointer = &value;
static volatile unsigned ticks, raced;
static unsigned char *heap, *shared, *unforked, *wiped, *hidden, *file, *code, *moving;
static int never[2];

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void fail(const char *what) {
    printf("%s\n", what);
    exit(1);
}

static unsigned char *map(size_t size, int protection, int flags, int fd) {
    unsigned char *start = mmap(0, size, protection, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    if (start == MAP_FAILED) fail("mmap");
    return start;
}

static void on_tick(int signal) { ticks++; }
static void stay_in_handler(int signal) { for (char byte;;) read(never[0], &byte, 1); }

static void *in_handler(void *unused) {
    pthread_setname_np(pthread_self(), "in-handler");
    raise(SIGUSR1);
    return 0;
}

// A snapshot must neither end this wait, nor lose the vector register that is live across it.
static void *waiter(void *unused) {
    pthread_setname_np(pthread_self(), "waiter");
    struct epoll_event event;
    for (long epoll = epoll_create1(0), round = 1;; round++) {
        long result = 232, kept, began = milliseconds();
        register long timeout asm("r10") = 40;
        asm volatile("movq %[round], %%xmm9; syscall; movq %%xmm9, %[kept]"
                     : "+a"(result), [kept] "=r"(kept)
                     : "D"(epoll), "S"(&event), "d"(1), "r"(timeout), [round] "r"(round)
                     : "rcx", "r11", "xmm9", "memory");
        if (result != 0 || kept != round || milliseconds() - began < 39) fail("a wait was disturbed");
    }
}

static void *racer(void *unused) {
    for (;; usleep(1500))
        for (int lap = 0; lap < 2000; lap++) raced = raced * 3 + ticks;
}

__attribute__((noinline)) void corrupt(void) { pointer = (int *)8; }

int main(int argc, char **argv) {
    int rw = PROT_READ | PROT_WRITE, fd = open("mapped", O_RDWR | O_CREAT, 0600), to_child[2];
    if (ftruncate(fd, 8 * PAGE) || pipe(never) || pipe(to_child)) fail("setup");
    heap = map(HEAP, rw, MAP_PRIVATE, -1);
    for (uint64_t at = 0, state = 1; at < HEAP; at++) heap[at] = (state = state * 6364136223846793005u + 1) >> 56;
    shared = map(64 << 20, rw, MAP_SHARED, -1);
    file = map(8 * PAGE, rw, MAP_SHARED, fd);
    unlink("mapped");
    code = map(PAGE, rw | PROT_EXEC, MAP_PRIVATE, -1);
    moving = map(PAGE, rw, MAP_PRIVATE, -1);
    hidden = map(PAGE, rw, MAP_PRIVATE, -1);
    madvise(unforked = map(PAGE, rw, MAP_PRIVATE, -1), PAGE, MADV_DONTFORK);
    madvise(wiped = map(PAGE, rw, MAP_PRIVATE, -1), PAGE, MADV_WIPEONFORK);
    if (fork() == 0) {
        close(to_child[1]);
        for (char byte; read(to_child[0], &byte, 1) == 1;) shared[byte * PAGE & 0xfffff]++;
        _exit(0);
    }

    sigset_t timer;
    sigemptyset(&timer);
    sigaddset(&timer, SIGALRM);
    signal(SIGALRM, on_tick);
    signal(SIGUSR1, stay_in_handler);
    pthread_sigmask(SIG_BLOCK, &timer, 0);
    pthread_t thread;
    pthread_create(&thread, 0, in_handler, 0);
    pthread_create(&thread, 0, waiter, 0);
    pthread_create(&thread, 0, racer, 0);
    pthread_sigmask(SIG_UNBLOCK, &timer, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, 0);

    long began = milliseconds(), length = argc > 1 ? atol(argv[1]) : 100000, pages = 1, is_corrupt = 0;
    for (unsigned round = 0; milliseconds() - began < length && access("stop", F_OK); round++) {
        unsigned char byte = round + raced;
        heap[round * 7919 % HEAP] += byte, unforked[0]++, wiped[1] += 2, file[round * 1021 % (8 * PAGE)] += byte;
        mprotect(hidden, PAGE, rw);
        unsigned sum = hidden[0] += byte;
        mprotect(hidden, PAGE, PROT_NONE);
        memcpy(code, (unsigned char[]){0xb8, byte, 0, 0, 0, 0xc3}, 6);
        moving = mremap(moving, pages * PAGE, (round % 5 + 1) * PAGE, MREMAP_MAYMOVE);
        pages = round % 5 + 1;
        sum += moving[0] += ((int (*)(void))code)();
        if (write(to_child[1], &byte, 1) != 1 || pwrite(fd, &byte, 1, round % PAGE) != 1) fail("write");
        if (round % 16 == 0 && system("true")) fail("system");
        for (int page = 0; page < 256; page++) sum += shared[page * PAGE] + heap[page * 7919] + file[page];
        printf("round %u at %ld: %u %u %u\n", round, milliseconds() - began, sum, unforked[0], wiped[1]);
        fflush(stdout);
        if (!is_corrupt && !access("corrupt", F_OK)) is_corrupt = 1, corrupt(), puts("corrupted");
        poll(0, 0, 4);
    }
    return *pointer - 1;
}
