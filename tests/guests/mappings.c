/* Private, shared and file-backed memory, and the calls that reshape it. */
#include "guest.h"

static void private_memory(void) {
    char *memory = map(3 * PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    memset(memory, 'a', 3 * PAGE);
    CHECK(madvise(memory + PAGE, PAGE, MADV_DONTNEED) == 0);
    memory = mremap(memory, 3 * PAGE, 1000 * PAGE, MREMAP_MAYMOVE);
    SAY("moved: %d %d %d %d", memory[0], memory[PAGE], memory[2 * PAGE], memory[999 * PAGE]);

    memcpy(memory, "\xb8\x2a\0\0\0\xc3", 6); /* mov eax, 42; ret */
    CHECK(mprotect(memory, PAGE, PROT_READ | PROT_EXEC) == 0);
    SAY("generated code: %d", ((int (*)(void))memory)());
    CHECK(munmap(memory, 1000 * PAGE) == 0);

    char *heap = sbrk(4 * PAGE);
    heap[3 * PAGE] = 1;
    sbrk(-4 * PAGE);
    sbrk(4 * PAGE);
    SAY("regrown heap: %d", heap[3 * PAGE]);
}

static void file_memory(void) {
    int file = open("mapped", O_RDWR | O_CREAT, 0600);
    CHECK(write(file, "first", 5) == 5);
    char *shared = map(PAGE, MAP_SHARED, file), *view = map(PAGE, MAP_PRIVATE, file), text[8] = "";
    SAY("mapped: %s %s", shared, view);
    CHECK(pwrite(file, "second", 6, 0) == 6);
    SAY("written: %s %s", shared, view);
    shared[0] = 'S';
    view[1] = 'E';
    CHECK(pread(file, text, 6, 0) == 6);
    SAY("stored: %s %s %s", shared, view, text);
    CHECK(ftruncate(file, 3) == 0);
    SAY("truncated: %s", shared);
}

static void shared_memory(void) {
    volatile int *counter = map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    pid_t child = fork();
    for (int turn = child == 0; turn < 20; turn += 2) {
        while (*counter != turn)
            usleep(100);
        ++*counter;
    }
    if (child == 0)
        _exit(0);
    CHECK(status_of(child) == 0);
    SAY("counted together to %d", *counter);
}

static int grow_stack(int depth) {
    volatile char frame[PAGE] = {1};
    return depth == 0 ? 0 : grow_stack(depth - 1) + frame[0];
}

int main(void) {
    SAY("stack of %d pages", grow_stack(1000));
    private_memory();
    file_memory();
    shared_memory();
}
