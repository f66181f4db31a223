/* Fills one register of each sort that the CPU has, with the words 1 to 8, and says which. */
#include "guest.h"

int main(void) {
    static const uint64_t words[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    int avx = __builtin_cpu_supports("avx"), avx512 = __builtin_cpu_supports("avx512f");
    SAY("sse%s%s", avx ? " avx256" : "", avx512 ? " avx512" : "");
    __asm__ volatile("movdqu %0, %%xmm9; fld1" : : "m"(words));
    if (avx)
        __asm__ volatile("vmovdqu %0, %%ymm10" : : "m"(words));
    if (avx512)
        __asm__ volatile("vmovdqu64 %0, %%zmm11; vmovdqu64 %0, %%zmm29; kmovw 48+%0, %%k3"
                         :
                         : "m"(words));
    __asm__ volatile(".globl filled; filled: nop; pxor %xmm9, %xmm9; fstp %st");
}
