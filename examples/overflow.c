// A crash far from its cause. One thread overruns an array and spoils the field after it; a million
// loop laps later, with no syscall between, it trusts that field. The seed decides whether it does.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORKERS = 3, BUCKETS = 8, LAPS = 1000000 };

// Without optimisation, these lie in memory in this order.
long buckets[BUCKETS] = {0};
long corrupted_field = 0; // An index into `weights`.

static long weights[4] = {2, 3, 5, 7};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long seed;

static void count(unsigned long key) {
    size_t bucket = key % (BUCKETS + 1); // The bug.
    buckets[bucket] += 1L << 40;
}

static unsigned long stir(unsigned long state) {
    for (long lap = 0; lap < LAPS; lap++)
        state = state * 6364136223846793005UL + 1442695040888963407UL;
    return state;
}

static long weigh(unsigned long state) {
    return (long)(state >> 60) * weights[corrupted_field];
}

static void *work(void *argument) {
    unsigned long key = seed + (unsigned long)argument;
    pthread_mutex_lock(&lock);
    count(key);
    long weight = weigh(stir(key));
    pthread_mutex_unlock(&lock);
    return (void *)weight;
}

int main(int argc, char **argv) {
    if (argc != 3 || strcmp(argv[1], "--seed") != 0) {
        fprintf(stderr, "usage: %s --seed NUMBER\n", argv[0]);
        return 2;
    }
    seed = strtoul(argv[2], NULL, 10);
    pthread_t workers[WORKERS];
    for (unsigned long index = 0; index < WORKERS; index++)
        pthread_create(&workers[index], NULL, work, (void *)index);
    for (int index = 0; index < WORKERS; index++) {
        void *weight;
        pthread_join(workers[index], &weight);
        printf("worker %d: %ld\n", index, (long)weight);
        fflush(stdout);
    }
}
