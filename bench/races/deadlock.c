/* Two locks are taken in opposite orders. */
#include "race.h"

static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};

static void *transfer(void *second) {
    int first = second && !IS_FIXED;
    work(second ? 3000 : 100);
    pthread_mutex_lock(&locks[first]);
    pthread_mutex_lock(&locks[!first]);
    pthread_mutex_unlock(&locks[!first]);
    pthread_mutex_unlock(&locks[first]);
    return NULL;
}

int main(void) {
    pthread_t thread = start_thread(transfer, &thread);
    transfer(NULL);
    join_thread(thread);
}
