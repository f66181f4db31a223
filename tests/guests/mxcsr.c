/* Threads keep their own MXCSR across switches, while all their vector registers are zero. */
#include "guest.h"
#include <xmmintrin.h>

static void *yield_often(void *wanted) {
    _mm_setcsr((long)wanted);
    for (int lap = 0; lap < 300; lap++) {
        __asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
                         "pxor %xmm\\n, %xmm\\n\n.endr");
        if (__builtin_cpu_supports("avx"))
            __asm__ volatile("vzeroall");
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = 1000}, NULL);
        /* Replay stops here, and has to load every thread again. */
        if (lap % 7 == 0)
            __builtin_ia32_rdtsc();
        CHECK(_mm_getcsr() == (long)wanted);
    }
    return NULL;
}

int main(void) {
    pthread_t other = start_thread(yield_often, (void *)0x1f85);
    yield_often((void *)0x7f80);
    join_thread(other);
    SAY("kept");
}
