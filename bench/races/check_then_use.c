/* Atomicity: a pointer is cleared between its test and its use. */
#include "race.h"

static int value = 1, *volatile pointer = &value;

static void *clear(void *unused) {
    work(3000);
    GUARDED(pointer = NULL);
    return NULL;
}

int main(void) {
    pthread_t thread = start_thread(clear, NULL);
    GUARDED(if (pointer) ++*pointer);
    join_thread(thread);
}
