/* Threads that update a 1 GB heap at random, with no lock and no syscall. */
#include "guest.h"

enum { THREADS = 4, UPDATES = 20000000, WORDS = (1 << 30) / sizeof(long) };

static volatile long *heap;

static void *update(void *seed) {
    uint64_t state = (uint64_t)seed;
    for (long lap = 0; lap < UPDATES; lap++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        heap[(state >> 32) % WORDS] += lap;
    }
    return NULL;
}

int main(void) {
    heap = memset(map(WORDS * sizeof(long), MAP_PRIVATE | MAP_ANONYMOUS, -1), 1, WORDS * sizeof(long));
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        threads[i] = start_thread(update, (void *)i);
    for (int i = 0; i < THREADS; i++)
        join_thread(threads[i]);
    unsigned long sum = 0;
    for (long word = 0; word < WORDS; word += PAGE / sizeof(long))
        sum += heap[word];
    SAY("%lu", sum);
}
