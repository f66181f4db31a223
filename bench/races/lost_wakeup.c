/* A wake-up comes between the test of a condition and the wait for it. */
#include "race.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static volatile int done;

static void *finish(void *unused) {
    work(10000);
    pthread_mutex_lock(&lock);
    done = 1;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
    return NULL;
}

int main(void) {
    pthread_t thread = start_thread(finish, NULL);
    while (!done) {
        pthread_mutex_lock(&lock);
        if (!IS_FIXED || !done)
            pthread_cond_wait(&changed, &lock);
        pthread_mutex_unlock(&lock);
    }
    join_thread(thread);
}
