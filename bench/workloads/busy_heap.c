/* busy_heap compute|scatter MEGABYTES: fills a heap beside a ticking thread. Then it computes and
   leaves the heap alone, or writes all over it at random. Neither makes a syscall. */
#include "guest.h"
#include "ticking.h"

enum { COMPUTING_LAPS = 2000000000, SCATTERING_LAPS = 200000000 };

static volatile uint64_t *heap, result;

static uint64_t next(uint64_t state) {
    return state * 6364136223846793005 + 1442695040888963407;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    pthread_t ticker = start_ticking();
    size_t size = (size_t)atol(argv[2]) << 20;
    heap = memset(map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1), 1, size);
    uint64_t state = 1, words = size / sizeof *heap;
    if (strcmp(argv[1], "scatter") == 0) {
        for (long lap = 0; lap < SCATTERING_LAPS; lap++) {
            state = next(state);
            heap[(state >> 32) * words >> 32] += lap;
        }
    } else {
        for (long lap = 0; lap < COMPUTING_LAPS; lap++)
            result = state = next(state);
    }
    finish_ticking(ticker);
}
