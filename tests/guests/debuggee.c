/* For a debugger that is itself recorded: a second thread passes a breakpoint, and then crashes. */
#include "guest.h"

__attribute__((noinline)) int twice(volatile int value) { return 2 * value; }

__attribute__((noinline)) void *crash(void *place) {
    *(volatile int *)place = twice(21);
    return NULL;
}

int main(void) { join_thread(start_thread(crash, (void *)8)); }
