/* Mutexes, barriers, timed waits, thread-local storage, and a main thread that leaves first. */
#include "guest.h"
#include <linux/futex.h>

enum { THREADS = 4, LAPS = 2000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;
static __thread long own;
static long total;

static void *add(void *step) {
    pthread_barrier_wait(&barrier);
    for (int lap = 0; lap < LAPS; lap++) {
        pthread_mutex_lock(&lock);
        long seen = total;
        if (lap % 100 == 0)
            sched_yield();
        total = seen + (long)step;
        own += (long)step;
        pthread_mutex_unlock(&lock);
    }
    return (void *)own;
}

static void *outlive(void *main_thread) {
    join_thread((pthread_t)main_thread);
    SAY("the main thread has left");
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (long i = 0; i < THREADS; i++)
        threads[i] = start_thread(add, (void *)(i + 1));
    for (int i = 0; i < THREADS; i++)
        SAY("thread %d added %ld", i, (long)join_thread(threads[i]));
    SAY("total %ld", total);

    int word = 1;
    struct timespec moment = {.tv_nsec = 2000000};
    FAILS_WITH(EAGAIN, syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, NULL));
    FAILS_WITH(ETIMEDOUT, syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 1, &moment));
    CHECK(syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1) == 0);

    start_thread(outlive, (void *)pthread_self());
    pthread_exit(NULL);
}
