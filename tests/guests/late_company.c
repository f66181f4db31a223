// Runs a long start-up alone, with thousands of accesses to memory, before it has a second thread.
#include "guest.h"

#define TEN(x) x x x x x x x x x x
static volatile int counter;

static void *work(void *unused) {
    TEN(TEN(counter++;))
    return unused;
}

int main(void) {
    TEN(TEN(TEN(counter++; counter++;)))
    pthread_t thread = start_thread(work, NULL);
    work(NULL);
    join_thread(thread);
}
