/* Order: a thread uses what its parent sets up only after starting it. */
#include "race.h"

static const char *volatile name;

static void *greet(void *unused) {
    work(20000);
    return (void *)strlen(name);
}

int main(void) {
    if (IS_FIXED)
        name = "world";
    pthread_t thread = start_thread(greet, NULL);
    name = "world";
    return join_thread(thread) != (void *)5;
}
