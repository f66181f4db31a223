/* Stores through a second view of shared memory, and fills and copies a large array. */
#include "guest.h"

char *shown, from[1 << 16], to[1 << 16];

static void scribble(char *view, char value) {
    view[PAGE + 1] = value;
}

static void begin(void) {}

int main(void) {
    int file = memfd_create("views", 0);
    CHECK(ftruncate(file, 2 * PAGE) == 0);
    shown = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, PAGE);
    begin();
    for (char value = 1; value <= 2; value++) {
        char *view = map(2 * PAGE, MAP_SHARED, file);
        scribble(view, value);
        munmap(view, 2 * PAGE);
    }
    void *start = from, *source = from;
    long count = sizeof from;
    __asm__ volatile("rep stosb" : "+D"(start), "+c"(count) : "a"(7) : "memory");
    start = to, count = sizeof to / 8;
    __asm__ volatile("rep movsq" : "+D"(start), "+S"(source), "+c"(count) : : "memory");
    return 0;
}
