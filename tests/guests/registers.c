/* A syscall must leave the flags, the red zone and the registers alone, however it is routed. */
#include "guest.h"

/* Carry, parity, adjust, zero, sign, direction and overflow. */
enum { FLAGS = 0xcd5 };

static long flags_after_syscall(long flags) {
    long number = SYS_getuid;
    __asm__ volatile("sub $128, %%rsp; push %[flags]; popfq;"
                     "mov %[number], %%eax; syscall;"
                     "pushfq; pop %[flags]; cld; add $128, %%rsp"
                     : "+a"(number), [flags] "+d"(flags)
                     : [number] "i"(SYS_getuid)
                     : "rcx", "r11", "cc", "memory");
    return flags & FLAGS;
}

int main(void) {
    for (long flags = FLAGS; flags != 0; flags = (flags - 1) & FLAGS)
        CHECK(flags_after_syscall(flags) == flags);
    for (long lap = 0; lap < 100; lap++) {
        long result, red_zone, vector, argument = lap;
        char carry;
        __asm__ volatile("movq %[argument], %%xmm3; mov %[argument], -8(%%rsp); stc;"
                         "mov %[number], %%eax; syscall;"
                         "setc %[carry]; mov -8(%%rsp), %[red_zone]; movq %%xmm3, %[vector]"
                         : "=&a"(result), [argument] "+d"(argument), [carry] "=r"(carry),
                           [red_zone] "=r"(red_zone), [vector] "=r"(vector)
                         : [number] "i"(SYS_getuid)
                         : "rcx", "r11", "xmm3", "memory");
        CHECK(result == getuid() && carry && argument == lap && red_zone == lap && vector == lap);
    }
    SAY("intact");
}
