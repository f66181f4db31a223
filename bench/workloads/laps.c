/* laps LAPS MEGABYTES: fills that much memory, then loops with no syscall, makes one bad store a
   tenth of the way in, and crashes at the end. */
#include <stdlib.h>
#include <string.h>

long sum, *volatile pointer = &sum;
long unused[1000];
char *heap;

__attribute__((noinline)) void add(long lap) {
    sum += lap;
}

int main(int count, char **arguments) {
    long laps = atol(arguments[1]), bytes = atol(arguments[2]) << 20;
    heap = memset(malloc(bytes), 1, bytes);
    for (long lap = 0; lap < laps; lap++) {
        add(lap);
        if (lap == laps / 10)
            pointer = NULL;
    }
    return *pointer;
}
