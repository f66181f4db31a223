/* A bad store early in a long loop with no syscall, and a crash after it. */
#include "guest.h"

const long LAPS = 60000000;
long sum, *pointer = &sum;

static void add(long lap) {
    sum += lap;
}

int main(void) {
    for (long lap = 0; lap < LAPS; lap++) {
        add(lap);
        if (lap == 1000)
            pointer = NULL;
    }
    return *pointer;
}
