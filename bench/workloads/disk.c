/* disk map MEGABYTES: beside a ticking thread, maps a file of that size, shared and writable, and unmaps it.
   disk read SECONDS: beside a ticking thread, takes in about 8 MB of random data in each second. */
#include "guest.h"
#include "ticking.h"
#include <sys/random.h>

static char block[1 << 20];

static void map_file(long megabytes) {
    int file = open(".", O_TMPFILE | O_RDWR, 0600);
    memset(block, 1, sizeof block);
    for (long i = 0; i < megabytes; i++)
        CHECK(write(file, block, sizeof block) == sizeof block);
    pthread_t ticker = start_ticking();
    char *memory = map(megabytes << 20, MAP_SHARED, file);
    for (long i = 0; i < megabytes; i++)
        memory[i << 20]++;
    CHECK(munmap(memory, megabytes << 20) == 0);
    finish_ticking(ticker);
}

static void take_data(long seconds) {
    pthread_t ticker = start_ticking();
    for (double end = milliseconds() + seconds * 1e3; milliseconds() < end; usleep(1000))
        CHECK(getrandom(block, 8 << 10, 0) == 8 << 10);
    finish_ticking(ticker);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    (strcmp(argv[1], "map") == 0 ? map_file : take_data)(atol(argv[2]));
}
