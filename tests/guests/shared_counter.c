/* shared_counter FILE: computes for a while, then counts itself in a mapping of FILE. */
#include "guest.h"

int main(int argc, char **argv) {
    CHECK(argc == 2);
    long *count = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    CHECK(count != MAP_FAILED);
    for (volatile long lap = 0; lap < 2000000; lap++) {
    }
    SAY("%ld", __atomic_add_fetch(count, 1, __ATOMIC_SEQ_CST));
}
