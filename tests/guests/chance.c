/* Prints what differs on every run: clocks, the TSC, random bytes, ids and addresses. */
#include "guest.h"
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/time.h>

int main(int argc, char **argv) {
    struct timespec now, resolution;
    struct timeval day;
    CHECK(clock_gettime(CLOCK_MONOTONIC, &now) == 0 && gettimeofday(&day, NULL) == 0);
    CHECK(clock_getres(CLOCK_MONOTONIC, &resolution) == 0 && labs(time(NULL) - day.tv_sec) < 60);
    SAY("vDSO: %ld %ld %ld %d", now.tv_nsec, day.tv_usec, resolution.tv_nsec, sched_getcpu());

    unsigned processor;
    unsigned long long earlier = __builtin_ia32_rdtsc();
    usleep(1000);
    unsigned long long later = __builtin_ia32_rdtscp(&processor);
    CHECK(earlier < later);
    SAY("TSC: %llu %llu %u", earlier, later, processor);

    long random;
    CHECK(getrandom(&random, sizeof random, 0) == sizeof random);
    SAY("random: %lx %lx", random, *(long *)getauxval(AT_RANDOM));
    SAY("pid %d, stack %p, heap %p, code %p", getpid(), (void *)argv, malloc(1), (void *)printf);
}
