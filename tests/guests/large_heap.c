/* large_heap CASE: moments between syscalls, beside a heap that is too large to hash while the program waits. */
#include "guest.h"
#include "filter.h"
#include <sys/prctl.h>
#include <sys/time.h>

enum { SIZE = 72 << 20 };

static volatile int rang, children_died;
static char *volatile heap;

static void ring(int signal, siginfo_t *info, void *context) {
    rang++;
}

static void note_death(int signal, siginfo_t *info, void *context) {
    children_died++;
}

static void set_timer(int interval) {
    rang = 0;
    handle(SIGALRM, ring, 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, interval}, {0, 1000}}, NULL) == 0);
}

/* No register points at the counter for long, so the laps differ only in its page. */
static void count_until_timer(volatile long *counter) {
    static volatile long *volatile pointer;
    pointer = counter;
    set_timer(0);
    __asm__ volatile("1: mov %0, %%rax; incq 72(%%rax); xor %%eax, %%eax; .rept 70; imul %%eax, %%eax; .endr;"
                     "cmpl $0, %1; je 1b" :: "m"(pointer), "m"(rang) : "rax", "memory");
    SAY("%ld laps", counter[9]);
}

/* The counter is in memory that a fork does not freeze. */
static void count_in(int flags, int advice) {
    long *page = map(PAGE, flags | MAP_ANONYMOUS, -1);
    CHECK(madvise(page, PAGE, advice) == 0);
    count_until_timer(page);
}

static void unnoticed(void) {
    int ends[2];
    char byte;
    CHECK(pipe2(ends, O_NONBLOCK) == 0);
    handle(SIGCHLD, note_death, 0);
    count_until_timer((long *)(heap + SIZE / 2 / PAGE * PAGE));
    CHECK(close(ends[1]) == 0 && read(ends[0], &byte, 1) == 0);
    FAILS_WITH(ECHILD, waitpid(-1, NULL, __WALL));
    usleep(50000);
    CHECK(children_died == 0);
}

static void *look_at_progress(void *unused) {
    for (int seen = 0; seen < 2; usleep(200)) {
        size_t done = 0;
        while (done < SIZE && heap[done] == seen + 1)
            done += PAGE;
        if (done > 0 && done < SIZE)
            SAY("inside string %d, at %zu", ++seen, done), rang = seen;
    }
    return NULL;
}

/* Repeats each instruction until another thread has seen it half done. */
static void strings(void) {
    char *twos = memset(map(SIZE, MAP_PRIVATE | MAP_ANONYMOUS, -1), 2, SIZE);
    CHECK(madvise(heap, SIZE, MADV_DONTNEED) == 0);
    pthread_t looker = start_thread(look_at_progress, NULL);
    while (rang < 2) {
        char *to = heap, *from = twos;
        size_t count = rang ? SIZE / 8 : SIZE;
        if (count == SIZE)
            __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(1) : "memory");
        else
            __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count) :: "memory");
        CHECK(to == heap + SIZE && memcmp(heap, heap + 1, SIZE - 1) == 0);
        CHECK(madvise(heap, SIZE, MADV_DONTNEED) == 0);
    }
    join_thread(looker);
}

static volatile long laps[2];

static void tally(int signal, siginfo_t *info, void *context) {
    static long sum;
    sum = sum * 31 + laps[0] + laps[1];
    if (++rang % 8 == 0)
        SAY("%lx", sum);
}

/* During one tick in eight, a few of its laps read the time stamp counter or make a call. */
static void *scatter(void *which) {
    static volatile uint64_t states[2];
    while (rang < 40) {
        uint64_t state = states[(long)which] = states[(long)which] * 6364136223846793005 + 1442695040888963407;
        heap[(state >> 32) * SIZE >> 32]++;
        if (++laps[(long)which] % 300001 == 0 && rang % 8 == 7)
            heap[0] += laps[(long)which] % 2 ? __builtin_ia32_rdtsc() : getppid();
    }
    return NULL;
}

static void scatter_in_two_threads(void) {
    handle(SIGALRM, tally, 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL) == 0);
    pthread_t other = start_thread(scatter, (void *)1);
    scatter(NULL);
    join_thread(other);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
    unsigned char sum = 0;
    for (size_t at = 1; at < SIZE; at++)
        sum += heap[at] - 1;
    SAY("%ld and %ld laps, %d", laps[0], laps[1], sum);
}

/* Only the first two instructions make room for a jump, and most interrupts come between them. */
static void run_narrow_loop(void) {
    static volatile long result;
    set_timer(20000);
    __asm__ volatile("1: imul %%rax, %%rax; inc %%eax; mov %%rax, %0; cmpl $12, %1; jl 1b"
                     : "=m"(result) : "m"(rang) : "rax", "memory");
    SAY("%lx", result);
}

static void scatter_beyond_the_trace(void) {
    char table[8];
    scatter_in_two_threads();
    syscall(SYS_modify_ldt, 1, table, 0);
    pid_t child = fork();
    if (child == 0) {
        rang = 30;
        scatter_in_two_threads();
        _exit(0);
    }
    CHECK(status_of(child) == 0);
}

int main(int argc, char **argv) {
    heap = memset(map(SIZE, MAP_PRIVATE | MAP_ANONYMOUS, -1), 1, SIZE);
    if (strcmp(argv[1], "filtered") == 0)
        CHECK(0 == INSTALL(0, LOAD(NUMBER), IF(SYS_clone, 1), FAIL(EPERM), ALLOW));
    if (strcmp(argv[1], "subreaper") == 0)
        CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    if (strcmp(argv[1], "shared") == 0)
        count_in(MAP_SHARED, MADV_NORMAL);
    else if (strcmp(argv[1], "wiped") == 0)
        count_in(MAP_PRIVATE, MADV_WIPEONFORK);
    else if (strcmp(argv[1], "strings") == 0)
        strings();
    else if (strcmp(argv[1], "scatter") == 0)
        scatter_in_two_threads();
    else if (strcmp(argv[1], "narrow") == 0)
        run_narrow_loop();
    else if (strcmp(argv[1], "outlive") == 0)
        scatter_beyond_the_trace();
    else
        unnoticed();
}
