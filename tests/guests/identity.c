/* Names a thread, which then crashes. It has functions that ask who it is, and what the time is. */
#include "guest.h"
#include <semaphore.h>
#include <x86intrin.h>

static sem_t is_named;
static struct timespec began;
static long ids[4];
static unsigned long long ticks;

int knows_its_ids(void) {
    return getpid() == ids[0] && gettid() == ids[1] && getuid() == ids[2] && getppid() == ids[3];
}

int knows_the_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long waited = (now.tv_sec - began.tv_sec) * 1000 + (now.tv_nsec - began.tv_nsec) / 1000000;
    return waited >= 40 && waited < 100000 && __rdtsc() >= ticks;
}

static void *crash(void *nowhere) {
    sem_wait(&is_named);
    memcpy(ids, (long[]){getpid(), gettid(), getuid(), getppid()}, sizeof ids);
    return *(void **)nowhere;
}

int main(void) {
    enum { SECRET = 64 << 20 };
    CHECK(madvise((char *)map(SECRET + 2 * PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1) + PAGE, SECRET, MADV_DONTDUMP) == 0);
    clock_gettime(CLOCK_MONOTONIC, &began);
    ticks = __rdtsc();
    usleep(50000);
    SAY("%ld", time(NULL));
    pthread_t thread = start_thread(crash, NULL);
    CHECK(pthread_setname_np(thread, "given") == 0);
    sem_post(&is_named);
    join_thread(thread);
}
