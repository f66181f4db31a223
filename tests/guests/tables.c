/* Loops for long, then touches more memory than debug registers can watch, on two threads. */
#include "guest.h"

struct item {
    signed char small;
    unsigned bits : 3;
    struct item *next;
} items[3] = {{-1, 5, &items[1]}, {-2, 6, &items[2]}, {-3, 7}}, *item = items;

long table[4096], a, b, c, d, e, f, sum;
__thread long own;

static void visit(long lap) {
    sum += lap;
}

static void *work(void *unused) {
    table[4000] = 2;
    f = table[17];
    return NULL;
}

int main(void) {
    for (long lap = 0; lap < 3000000; lap++) {
        visit(lap);
        if (lap % 1000000 == 999999) {
            item = item->next;
            getppid();
        }
    }
    table[17] = 1;
    pthread_join(start_thread(work, NULL), NULL);
    own = 4;
    e = 3;
    e = 3;
    __atomic_add_fetch(&e, 1, __ATOMIC_RELAXED);
    long *to = table, count = 4096;
    __asm__ volatile("rep stosq" : "+D"(to), "+c"(count) : "a"(0L) : "memory");
    _exit(0);
}
