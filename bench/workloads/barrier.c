/* barrier ROUNDS pause|poll: two threads meet again and again at a barrier at which they spin. */
#include "guest.h"
#include <stdatomic.h>
#include <x86intrin.h>

static atomic_long arrivals;
static long rounds;

static void *with_pause(void *unused) {
    for (long round = 1; round <= rounds; round++)
        for (arrivals++; arrivals < 2 * round;)
            _mm_pause();
    return NULL;
}

static void *with_polling(void *unused) {
    for (long round = 1; round <= rounds; round++)
        for (arrivals++; arrivals < 2 * round;) {}
    return NULL;
}

int main(int count, char **arguments) {
    rounds = atol(arguments[1]);
    void *(*meet)(void *) = strcmp(arguments[2], "pause") == 0 ? with_pause : with_polling;
    pthread_t other = start_thread(meet, NULL);
    meet(NULL);
    join_thread(other);
    SAY("%ld arrivals", arrivals);
}
