// Loses an update if a thread is held up inside generated code, as in a large runtime with a JIT.
#include "guest.h"

__asm__(".pushsection .text\n.fill 3 << 20, 1, 0xcc\n.popsection");

static const unsigned char SLOW_INCREMENT[] = {
    0x8b, 0x07,                   // mov eax, [rdi]
    0xb9, 0x00, 0x00, 0x00, 0x01, // mov ecx, 1 << 24
    0xff, 0xc9, 0x75, 0xfc,       // 1: dec ecx; jnz 1b
    0xff, 0xc0, 0x89, 0x07, 0xc3, // inc eax; mov [rdi], eax; ret
};
static void (*increment)(int *);
static int counter;

static void *add(void *microseconds) {
    usleep((long)microseconds);
    increment(&counter);
    return NULL;
}

int main(void) {
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    increment = memcpy(code, SLOW_INCREMENT, sizeof SLOW_INCREMENT);
    pthread_t first = start_thread(add, (void *)100), second = start_thread(add, (void *)30000);
    join_thread(first);
    join_thread(second);
    printf("%d\n", counter);
    return counter != 2;
}
