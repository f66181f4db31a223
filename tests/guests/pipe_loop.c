/* pipe_loop LAPS: writes a word to a pipe and reads it back. */
#include "guest.h"

int main(int argc, char **argv) {
    int ends[2];
    long sum = 0, word;
    CHECK(argc == 2 && pipe(ends) == 0);
    for (long lap = atol(argv[1]); lap > 0; lap--) {
        CHECK(write(ends[1], &lap, sizeof lap) == sizeof lap);
        CHECK(read(ends[0], &word, sizeof word) == sizeof word);
        sum += word;
    }
    SAY("%ld", sum);
}
