/* One thread makes all its calls while it holds a lock, so its turns end only then. Another needs that
   lock now and then. As in Go's runtime, it yields before it sleeps, so a wake does not find it asleep. */
#include "guest.h"

#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>

enum { FREE, HELD, WANTED };

static atomic_int lock, is_done;

static void take(void) {
    if (!atomic_compare_exchange_strong(&lock, &(int){FREE}, HELD)) {
        while (atomic_exchange(&lock, WANTED) != FREE) sched_yield();
    }
}

static void give(void) {
    if (atomic_exchange(&lock, FREE) == WANTED) syscall(SYS_futex, &lock, FUTEX_WAKE_PRIVATE, 1);
}

static void *hog(void *) {
    while (!is_done) {
        take();
        getppid();
        give();
        for (volatile int lap = 0; lap < 20000; lap++) {}
    }
    return NULL;
}

int main(void) {
    pthread_t other = start_thread(hog, NULL);
    for (int round = 0; round < 20; round++) {
        usleep(500);
        take();
        give();
    }
    is_done = 1;
    join_thread(other);
    SAY("done");
}
