/* A worker says that it is done, and then touches its state once more. */
#include "race.h"

struct job { volatile int done, statistics; };

static void *run(void *argument) {
    struct job *job = argument;
    job->done = 1;
    job->statistics++;
    return NULL;
}

int main(void) {
    struct job *job = map(PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    pthread_t thread = start_thread(run, job);
    do
        work(3000);
    while (!job->done);
    if (IS_FIXED)
        join_thread(thread);
    munmap(job, PAGE);
    if (!IS_FIXED)
        join_thread(thread);
}
