/* without_clock [COMMAND...]: runs a command under a filter that refuses to read one clock, or else reads it. */
#include "guest.h"
#include "filter.h"

int main(int argc, char **argv) {
    if (argc > 1) {
        CHECK(0 == INSTALL(0, LOAD(NUMBER),
            IF(SYS_clock_gettime, 3), LOAD(FIRST_ARGUMENT), IF(CLOCK_TAI, 1), FAIL(EPERM), ALLOW));
        CHECK(execvp(argv[1], argv + 1) == 0);
    }
    struct timespec now;
    CHECK(clock_gettime(CLOCK_TAI, &now) == 0);
    SAY("%ld", now.tv_nsec);
    CHECK(syscall(SYS_clock_gettime, CLOCK_TAI, &now) == -1 && errno == EPERM);
}
