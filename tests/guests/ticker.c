/* A parent and a child each log a tick every 100 ms, with the local time and in several writes. */
#include "guest.h"
#include <time.h>

int tick;

static void log_tick(const char *who) {
    struct timespec now;
    char stamp[32], rest[64];
    CHECK(clock_gettime(CLOCK_REALTIME, &now) == 0);
    size_t length = strftime(stamp, sizeof stamp, "%H:%M:%S", localtime(&now.tv_sec));
    CHECK(write(1, stamp, length) == length);
    length = sprintf(rest, ".%03ld %s tick %d\n", now.tv_nsec / 1000000, who, tick);
    CHECK(write(1, rest, length) == length);
}

int main(void) {
    pid_t child = fork();
    if (child == 0)
        CHECK(freopen("child.log", "w", stdout));
    for (tick = 0; tick < 5; tick++) {
        log_tick(child ? "parent" : "child");
        usleep(100000);
    }
    CHECK(child == 0 || status_of(child) == 0);
}
