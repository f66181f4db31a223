/* Long stretches with no syscall, cut by preemptions or by a timer. The argument says which. */
#include "guest.h"
#include <sys/time.h>

enum { KEYS = 20000, SORTS = 150, TINY_LAPS = 300000000 };

static volatile long ticks, counter;

static void tick(int signal, siginfo_t *info, void *context) { ticks++; }

static int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }

static void *sort(void *sorts) {
    int keys[KEYS];
    unsigned seed = 1;
    for (long lap = 0; lap < (long)sorts; lap++) {
        for (int index = 0; index < KEYS; index++)
            keys[index] = rand_r(&seed) >> 1;
        qsort(keys, KEYS, sizeof *keys, compare);
        counter += keys[KEYS / 2];
    }
    return NULL;
}

int main(int count, char **arguments) {
    if (strcmp(arguments[1], "threads") == 0) {
        pthread_t other = start_thread(sort, (void *)SORTS);
        sort((void *)SORTS);
        join_thread(other);
    } else {
        handle(SIGALRM, tick, 0);
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL) == 0);
        if (strcmp(arguments[1], "timer") == 0)
            sort((void *)(2 * SORTS));
        else
            while (++counter < TINY_LAPS) {}
    }
    SAY("%ld, %ld ticks", counter, ticks);
}
