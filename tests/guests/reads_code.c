/* Sums its own code, asks the CPU about itself, and puts other code and data where code had been. */
#include "guest.h"

#define STEP(name) __attribute__((section("steps"))) int name(int number) { return number + 1; }
STEP(first) STEP(second) STEP(third) STEP(fourth) STEP(fifth) STEP(sixth)
extern unsigned char __start_steps[], __stop_steps[];

unsigned char *const place = (void *)0x30000000;

static unsigned sum_of(const unsigned char *start, const unsigned char *end) {
    unsigned sum = 0;
    while (start < end)
        sum = 31 * sum + *start++;
    return sum;
}

static void put(const void *bytes, size_t length, int protection) {
    mmap(place, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    memcpy(place, bytes, length);
    CHECK(mprotect(place, PAGE, protection) == 0);
}

static void on_trap(int signal) {}

static void generated_code_is_ready(void) {}

int main(int count, char **arguments) {
    if (count > 1) {
        SAY("sum %u", sum_of(__start_steps, __stop_steps));
        return sixth(fifth(fourth(third(second(first(-6))))));
    }
    signal(SIGTRAP, on_trap);
    unsigned leaf = 0, subleaf = 0;
    __asm__ volatile(".globl asks; asks: cpuid" : "+a"(leaf), "+c"(subleaf) : : "rbx", "rdx");
    /* movabs $0x1111111111111111, %rax; ret */
    put("\x48\xb8\x11\x11\x11\x11\x11\x11\x11\x11\xc3", 11, PROT_READ | PROT_EXEC);
    SAY("earlier %lx", ((long (*)(void))place)());
    put("\x90\x90\x90\x90\x90\x90\x90\x90\x90\x90\xc3", 11, PROT_READ | PROT_EXEC);
    ((void (*)(void))place)();
    generated_code_is_ready();
    put("\0\0\0\0\0\0\0\0\0\0\0", 11, PROT_READ);
    SAY("data %u", sum_of(place, place + PAGE));
    __asm__ volatile(".globl traps; traps: int3");
}
