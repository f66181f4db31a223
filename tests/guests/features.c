/* Prints what each way of asking says about the CPU. */
#include "guest.h"
#include <cpuid.h>
#include <sys/auxv.h>

#define HAS(name) (__builtin_cpu_supports(name) ? " " name : "")

int main(void) {
    unsigned a, b, c, d, xcr0 = 0;
    __cpuid(1, a, b, c, d);
    if (c & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "rdx");
    SAY("features%s%s%s%s%s; xcr0 %x; hwcap2 %lx", HAS("sse2"), HAS("sse4.2"), HAS("avx2"),
        HAS("aes"), HAS("avx512f"), xcr0, getauxval(AT_HWCAP2));
}
