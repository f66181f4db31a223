/* One string instruction overwrites a variable, and runs on until it faults. */
#include "guest.h"

long *victim;

int main(void) {
    char *to = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(to + 2 * PAGE, PAGE, PROT_NONE) == 0);
    victim = (long *)(to + PAGE);
    for (size_t length = 1 << 20;;)
        __asm__ volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(1) : "memory");
}
