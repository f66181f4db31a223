/* crowd KIND COUNT: that many threads or processes are alive at once, and then all end. */
#include "guest.h"

static pthread_barrier_t barrier;
static long count, *arrivals;

/* Mixes in who has come, so that the result depends on the order. */
static void arrive(long number) {
    long seen = *arrivals;
    while (!__atomic_compare_exchange_n(arrivals, &seen, (seen * 31 + number) % 1000003, 0, 5, 5)) {}
}

static void *meet(void *number) {
    pthread_barrier_wait(&barrier);
    arrive((long)number);
    return NULL;
}

static pthread_t *start_threads(void) {
    pthread_t *threads = calloc(count, sizeof *threads);
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 64 << 10) == 0);
    CHECK(pthread_barrier_init(&barrier, NULL, count + 1) == 0);
    for (long n = 0; n < count; n++) CHECK(pthread_create(&threads[n], &small, meet, (void *)n) == 0);
    return threads;
}

static void threads(void) {
    pthread_t *threads = start_threads();
    pthread_barrier_wait(&barrier);
    for (long n = 0; n < count; n++) join_thread(threads[n]);
}

static void killed_threads(void) {
    pid_t child = fork();
    // cppcheck-suppress leakReturnValNotUsed
    if (!child) start_threads(), raise(SIGKILL);
    CHECK(status_of(child) == 128 + SIGKILL);
}

/* Each waits for the end of a pipe, which comes when the last has been born. */
static void processes(void) {
    int gate[2];
    pid_t *children = calloc(count, sizeof *children);
    CHECK(pipe(gate) == 0);
    for (long n = 0; n < count; n++) {
        CHECK((children[n] = fork()) >= 0);
        if (children[n]) continue;
        CHECK(close(gate[1]) == 0 && read(gate[0], &n, 1) == 0);
        arrive(n);
        _exit(n % 50);
    }
    close(gate[1]);
    for (long n = 0; n < count; n++) CHECK(status_of(children[n]) == n % 50);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    count = atol(argv[2]);
    arrivals = map(PAGE, MAP_ANONYMOUS | (strcmp(argv[1], "sharers") ? MAP_PRIVATE : MAP_SHARED), -1);
    if (!strcmp(argv[1], "threads")) threads();
    else if (!strcmp(argv[1], "killed_threads")) killed_threads();
    else processes();
    SAY("%ld came, in order %ld", count, *arrivals);
}
