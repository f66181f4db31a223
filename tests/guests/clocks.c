/* Calls each function of the vDSO. */
#include "guest.h"
#include <sys/time.h>

struct timeval coarse;
struct timespec fine;

int main(void) {
    time(NULL);
    gettimeofday(&coarse, NULL);
    clock_gettime(CLOCK_MONOTONIC, &fine);
    clock_getres(CLOCK_MONOTONIC, &fine);
    sched_getcpu();
    return 0;
}
