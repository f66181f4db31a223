/* Atomicity: an increment that is a load and a store. */
#include "race.h"

static volatile int counter;

static void *add(void *microseconds) {
    work((long)microseconds);
    GUARDED(counter++);
    return NULL;
}

int main(void) {
    pthread_t first = start_thread(add, (void *)100), second = start_thread(add, (void *)2000);
    join_thread(first);
    join_thread(second);
    return counter != 2;
}
