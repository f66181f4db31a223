/* A child changes shared memory while its parent waits, and then the parent does. */
#include "guest.h"

int *shared;

static void wait_for_child(void) {
    pid_t child = fork();
    if (child == 0) {
        *shared = 1;
        _exit(0);
    }
    CHECK(status_of(child) == 0);
}

int main(void) {
    shared = map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    wait_for_child();
    *shared += 1;
    return 0;
}
