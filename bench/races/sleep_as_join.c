/* Order: a sleep stands in for waiting. */
#include "race.h"

static volatile int result;

static void *compute(void *unused) {
    result = 42;
    return NULL;
}

int main(void) {
    pthread_t thread = start_thread(compute, NULL);
    work(200000);
    if (IS_FIXED)
        join_thread(thread);
    return result != 42;
}
