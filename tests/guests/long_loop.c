/* Computes for about a second, with no syscall. */
#include "guest.h"
#include <dlfcn.h>

volatile long lap;

int main(void) {
    SAY("looping");
    for (unsigned long state = 1; lap < 500000000; lap++)
        __asm__ volatile("imul %0, %0; imul %0, %0" : "+r"(state));
    CHECK(dlopen("libm.so.6", RTLD_NOW));
    SAY("done");
}
