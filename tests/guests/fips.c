/* As the FIPS builds of BoringSSL do, it checks its own code, and uses `rdrand` only if `cpuid` offers it. */
#include "guest.h"

#include <cpuid.h>

uint64_t in_module(void);
asm(".text; in_module: .cfi_startproc; rdrand %rax; ret; .cfi_endproc");

int main(void) {
    unsigned a, b, c, d;
    __cpuid(1, a, b, c, d);
    const volatile unsigned char *code = (void *)in_module;
    SAY("FIPS integrity test: %s", code[1] == 0x0f && code[2] == 0xc7 ? "passed" : "failed");
    if (c & bit_RDRND) in_module();
}
