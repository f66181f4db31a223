/* A null pointer is stored, and then copied four times, with a long computation and some syscalls
 * between each step and the next. The argument is the number of laps in each computation. */
#include <stdlib.h>
#include <unistd.h>

static long target, *volatile places[5];
static volatile unsigned long sum;

__attribute__((noinline)) static void compute(long laps) {
    for (long lap = 0; lap < laps; lap++) {
        sum = sum * 31 + lap;
        if (lap % 100000 == 0)
            getppid();
    }
}

int main(int count, char **words) {
    long laps = count > 1 ? atol(words[1]) : 0;
    for (int at = 0; at < 5; at++)
        places[at] = &target;
    places[0] = NULL;
    for (int at = 1; at < 5; at++) {
        compute(laps);
        places[at] = places[at - 1];
    }
    compute(laps);
    return *places[4];
}
