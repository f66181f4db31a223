/* A thread that sleeps for 1 ms in a loop, and notes its longest wait. Include it after guest.h. */

static volatile _Bool ticking = 1;
static double last_tick, longest_wait;

static double milliseconds(void) {
    struct timespec now;
    CHECK(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void *tick(void *unused) {
    do {
        usleep(1000);
        double now = milliseconds();
        if (now - last_tick > longest_wait)
            longest_wait = now - last_tick;
        last_tick = now;
    } while (ticking);
    return NULL;
}

static pthread_t start_ticking(void) {
    last_tick = milliseconds();
    return start_thread(tick, NULL);
}

static void finish_ticking(pthread_t ticker) {
    ticking = 0;
    join_thread(ticker);
    SAY("longest wait: %.1f ms", longest_wait);
}
