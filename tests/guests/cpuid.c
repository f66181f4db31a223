/* Prints the identity of the CPU, which depends on the core, from each core that it may use. */
#include "guest.h"
#include <cpuid.h>

int main(void) {
    unsigned a, b, c, d;
    cpu_set_t allowed, one;
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &allowed))
            continue;
        CPU_ZERO(&one);
        CPU_SET(core, &one);
        CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
        __cpuid(1, a, b, c, d);
        SAY("core %d: %x %x %x %x", core, a, b, c, d);
    }
    SAY("rdrand: %d", (c & bit_RDRND) != 0);
    __cpuid_count(7, 0, a, b, c, d);
    SAY("rdseed: %d, rdpid: %d, rtm: %d", (b & bit_RDSEED) != 0, (c & bit_RDPID) != 0,
        (b & bit_RTM) != 0);
    __cpuid(0, a, b, c, d);
    SAY("%.4s%.4s%.4s", (char *)&b, (char *)&d, (char *)&c);
}
