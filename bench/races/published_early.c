/* Order: an object is published one instruction before it is complete. */
#include "race.h"

static volatile int ready, payload;

static void *publish(void *unused) {
    if (IS_FIXED)
        payload = 42;
    ready = 1;
    payload = 42;
    return NULL;
}

int main(void) {
    pthread_t thread = start_thread(publish, NULL);
    work(3000);
    CHECK(!ready || payload == 42);
    join_thread(thread);
}
