/* A 1 GB heap and 100 threads. For each line of its input, it gives the longest wait since the last. */
#include "guest.h"
#include "ticking.h"
#include <sys/prctl.h>

enum { HEAP = 1 << 30, THREADS = 100 };

static void *doze(void *unused) {
    while (ticking)
        usleep(200000);
    return NULL;
}

int main(void) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    uint64_t *heap = map(HEAP, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    for (size_t word = 0; word < HEAP / 8; word += 8)
        heap[word] = word;
    for (int thread = 2; thread < THREADS; thread++)
        start_thread(doze, NULL);
    start_ticking();
    while (getchar() != EOF) {
        SAY("%.1f", longest_wait);
        longest_wait = 0;
    }
}
