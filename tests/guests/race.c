/* Prints the order in which threads happened to run, and exits while one is still blocked. */
#include "guest.h"

static volatile unsigned long history;

static void *scribble(void *id) {
    for (int lap = 0; lap < 300; lap++) {
        history = history * 31 + (long)id;
        usleep(lap % 7 * 10);
    }
    return NULL;
}

static void *block(void *unused) {
    pause();
    return NULL;
}

int main(void) {
    start_thread(block, NULL);
    pthread_t first = start_thread(scribble, (void *)1), second = start_thread(scribble, (void *)2);
    scribble((void *)3);
    join_thread(first);
    join_thread(second);
    SAY("%lx", history);
}
