/* Threads that die at the moments that suit the recorder least. */
#include "cases.h"
#include <x86intrin.h>

/* Each `rdtsc` is a ptrace stop, so these victims are nearly always in one. */
static void in_a_stop(void) {
    for (int round = 0; round < 25; round++) {
        pid_t victims[4];
        for (int i = 0; i < 4; i++)
            victims[i] = IN_CHILD(for (;;) __rdtsc());
        usleep(200);
        for (int i = 0; i < 4; i++)
            CHECK(kill(victims[i], SIGKILL) == 0);
        for (int i = 0; i < 4; i++)
            CHECK(status_of(victims[i]) == 128 + SIGKILL);
    }
}

static void *chatter(void *unused) {
    for (;;)
        CHECK(write(1, ".", 1) == 1);
}

static void in_a_write(void) {
    for (int round = 0; round < 20; round++) {
        CHECK(status_of(IN_CHILD(start_thread(chatter, NULL); usleep(500))) == 0);
        SAY("%d", round);
    }
}

int main(int argc, char **argv) {
    CASE(in_a_stop);
    CASE(in_a_write);
}
