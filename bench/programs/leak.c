/* Leaks one block from a thread, for AddressSanitizer's leak check to find. */
#include <pthread.h>
#include <stdlib.h>

static void *leak(void *unused) {
    for (int size = 1; size <= 1234; size++) {
        void *volatile block = malloc(size);
        if (size < 1234)
            free(block);
    }
    return unused;
}

int main(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, leak, NULL) || pthread_join(thread, NULL);
}
