/* Loads the code of ./generated, tells gdb of it as a JIT does, runs it, and withdraws it.
   With -DGENERATED, it is that code. */
#ifdef GENERATED
int generated(int number) {
    return number + 1;
}
#else
#include "guest.h"

enum action { NOTHING, REGISTER, UNREGISTER };

struct entry {
    struct entry *next, *previous;
    char *image;
    long size;
};

struct {
    int version, action;
    struct entry *changed, *first;
} __jit_debug_descriptor = {.version = 1};

void __jit_debug_register_code(void) {}

static void tell_gdb(enum action action, struct entry *entry) {
    __jit_debug_descriptor.action = action;
    __jit_debug_descriptor.changed = entry;
    __jit_debug_descriptor.first = action == REGISTER ? entry : NULL;
    __jit_debug_register_code();
}

int main(void) {
    static char image[1 << 16];
    struct entry entry = {.image = image};
    entry.size = read(open("generated", O_RDONLY), image, sizeof image);
    void *code = mmap((void *)0x20000000, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    memcpy(code, image + PAGE, PAGE);
    for (int round = 1; round <= 2; round++) {
        tell_gdb(REGISTER, &entry);
        ((int (*)(int))code)(round);
        tell_gdb(UNREGISTER, &entry);
    }
}
#endif
