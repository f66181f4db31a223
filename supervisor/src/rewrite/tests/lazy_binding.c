/* Built as a library and as its user, and run so that every call goes through the resolver. */
#include <assert.h>
#include <stdio.h>

typedef long vector __attribute__((vector_size(WIDTH)));
long last_lane(vector value, long a, long b, long c, long d);

#ifdef LIBRARY

static long implementation(vector value, long a, long b, long c, long d) {
    return value[WIDTH / 8 - 1] + a + b + c + d;
}

/* Runs inside the resolver, and destroys the registers that the resolver must restore. */
static void *choose(void) {
#if WIDTH > 16
    __asm__ volatile("vzeroall");
#else
    __asm__ volatile("pxor %xmm0, %xmm0");
#endif
    return implementation;
}

long last_lane(vector, long, long, long, long) __attribute__((ifunc("choose")));

#else

enum { DEPTH = 4096 };

/* Not on the stack, and not in registers that the resolver would save there. */
static char copy[DEPTH], first[DEPTH];
static volatile int lap;

/* Copies what a call with zeros leaves below the stack. On odd laps the upper halves of the
   vector registers are marked as in use, though they are still zero. */
static __attribute__((noinline)) void residue(void) {
#if WIDTH > 16
    __asm__ volatile("vzeroall; testb $1, %0; jz 1f;"
                     "vpcmpeqb %%xmm1, %%xmm1, %%xmm1; vinsertf128 $1, %%xmm1, %%ymm1, %%ymm1;"
                     "vinsertf128 $1, %%xmm0, %%ymm0, %%ymm1; 1:" : : "m"(lap));
#endif
    __asm__ volatile("xor %%eax, %%eax" : : : "rax");
    last_lane((vector){0}, 0, 0, 0, 0);
    volatile char *stack;
    __asm__ volatile("mov %%rsp, %0" : "=r"(stack));
    for (int i = 0; i < DEPTH; i++)
        copy[i] = stack[i - DEPTH];
}

int main(void) {
    vector value = {0};
    value[WIDTH / 8 - 1] = 1000;
    assert(last_lane(value, 1, 2, 3, 4) == 1010);

    for (lap = 0; lap < 100; lap++) {
        residue();
        for (int i = 0; i < DEPTH; i++) {
            assert(lap < 3 || WIDTH == 16 || first[i] == copy[i]);
            ((volatile char *)first)[i] = copy[i];
        }
    }
    puts("ok");
}

#endif
