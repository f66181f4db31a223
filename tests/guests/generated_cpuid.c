/* Runs cpuid from generated code on each core that it may use, and again in a child. */
#include "guest.h"

int main(void) {
    /* push rbx; mov eax, 1; cpuid; mov eax, ebx; pop rbx; ret */
    static const char code[] = "\x53\xb8\x01\x00\x00\x00\x0f\xa2\x89\xd8\x5b\xc3";
    unsigned (*identify)(void) = memcpy(map(PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1), code, sizeof code);
    CHECK(mprotect(identify, PAGE, PROT_READ | PROT_EXEC) == 0);
    cpu_set_t allowed, one;
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    pid_t child = fork();
    if (child != 0)
        CHECK(status_of(child) == 0);
    for (int core = 0; core < CPU_SETSIZE; core++) {
        CPU_ZERO(&one);
        CPU_SET(core, &one);
        if (CPU_ISSET(core, &allowed) && sched_setaffinity(0, sizeof one, &one) == 0)
            SAY("core %d: %x", core, identify());
    }
}
