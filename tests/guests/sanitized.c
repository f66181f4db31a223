/* sanitized THREADS [leak]: ends while threads wait and spin, each with the only pointer to a block. */
#include "guest.h"

static pthread_barrier_t started;
static int fds[2];

static void *hold(void *how) {
    char *volatile block = malloc(100);
    pthread_barrier_wait(&started);
    while (how == (void *)0)
        CHECK(read(fds[0], block, 1) == 1);
    while (how == (void *)1)
        usleep(100);
    for (;;)
        ++*(volatile char *)block;
}

static void *leak(void *unused) { return (void *)~(long)malloc(1234); }

int main(int argc, char **argv) {
    int threads = atoi(argv[1]);
    CHECK(pipe(fds) == 0);
    pthread_barrier_init(&started, NULL, threads + 1);
    for (long how = 0; how < threads; how++)
        pthread_detach(start_thread(hold, (void *)how));
    pthread_barrier_wait(&started);
    if (argc > 2)
        join_thread(start_thread(leak, NULL));
    SAY("done");
}
