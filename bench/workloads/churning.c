// A service with racing threads, a 64 MB heap that is churned, a timer and steady input. It runs for
// the seconds given, and dies of a store that it makes 1.5 s before that.
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

enum { WORKERS = 3, BLOCKS = 16384, WORDS = 512, BLOCKS_PER_REQUEST = 64 };

static long total;
long *volatile destination = &total;
static volatile long ticks, raced;
static uint64_t *blocks[BLOCKS];
static int requests[2];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void on_tick(int signal) { ticks += signal; }

static void replace_block(uint64_t state) {
    uint64_t *block = malloc(WORDS * sizeof *block);
    for (int word = 0; word < WORDS; word++) block[word] = state = state * 6364136223846793005u + 1;
    free(__atomic_exchange_n(&blocks[(state >> 40) % BLOCKS], block, __ATOMIC_SEQ_CST));
    raced = raced + ticks;
}

static void *work(void *unused) {
    for (uint64_t seed; read(requests[0], &seed, sizeof seed) == sizeof seed;)
        for (int block = 0; block < BLOCKS_PER_REQUEST; block++) replace_block(seed + block);
    return unused;
}

__attribute__((noinline)) static void misdirect(void) { destination = NULL; }

int main(int argc, char **argv) {
    double end = now() + (argc > 1 ? atof(argv[1]) : 60);
    if (pipe(requests)) return 1;
    for (int block = 0; block < 4 * BLOCKS; block++) replace_block(block);
    signal(SIGALRM, on_tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
    pthread_t worker;
    for (int number = 0; number < WORKERS; number++) pthread_create(&worker, NULL, work, NULL);
    // The pipe holds the input back, so the workers are always busy.
    for (uint64_t seeds[32]; now() < end;) {
        if (getrandom(seeds, sizeof seeds, 0) < 0 || write(requests[1], seeds, sizeof seeds) < 0) return 1;
        if (destination && now() > end - 1.5) misdirect();
    }
    *destination = raced;
}
