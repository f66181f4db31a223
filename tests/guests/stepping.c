/* Calls, a loop and syscalls to step through, then an exec if it is given a command. */
#include "guest.h"

long total;
int input;
__thread int own_variable = 41;

static long square(long number) {
    long result = number * number;
    return result;
}

static void add(long number) {
    total += square(number);
}

int main(int argc, char **argv) {
    int ends[2], sent = 77;
    for (long number = 1; number <= 5; number++)
        add(number);
    SAY("total %ld", total);
    own_variable++;
    close(-1);
    CHECK(pipe(ends) == 0 && write(ends[1], &sent, sizeof sent) == sizeof sent);
    CHECK(read(ends[0], &input, sizeof input) == sizeof input);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (argc > 1)
        execv(argv[1], argv + 1);
    return 3;
}
