/* Atomicity: a reader sees one of two fields that change together. */
#include "race.h"

static volatile long low, high;

static void *change(void *unused) {
    GUARDED(low = 1; high = 1);
    return NULL;
}

int main(void) {
    pthread_t thread = start_thread(change, NULL);
    work(3000);
    GUARDED(CHECK(low == high));
    join_thread(thread);
}
