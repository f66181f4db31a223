/* Rewrites 16 MiB again and again, so that no two checkpoints share it. */
#include "guest.h"
#include <string.h>

char memory[16 << 20];
int lap;

static void finished(void) {}

int main(void) {
    for (lap = 0; lap < 400; lap++) {
        memset(memory, lap, sizeof memory);
        getppid();
    }
    finished();
}
