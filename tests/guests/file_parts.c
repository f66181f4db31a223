/* Maps the parts of a file one after another, by every route, while the file changes. */
#include "cases.h"

enum { MIB = 1 << 20, SIZE = 4 * MIB + 100 };

static int file;

static void make_file(void) {
    static unsigned words[SIZE / 4];
    for (unsigned i = 0; i < SIZE / 4; i++)
        words[i] = i * 2654435761u;
    unlink("file");
    file = open("file", O_RDWR | O_CREAT, 0600);
    CHECK(write(file, words, SIZE) == SIZE);
    /* A file that was written in this very tick is not kept for the next mapping. */
    usleep(15000);
}

static char *view(size_t length, int protection, int flags, off_t offset) {
    char *memory = mmap(NULL, length, protection, flags, file, offset);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void show(const char *memory, size_t length) {
    unsigned sum = 0;
    for (size_t i = 0; i < length; i += 61)
        sum = sum * 31 + memory[i];
    SAY("%u", sum);
}

static void idle_between_parts(void) {
    make_file();
    for (int i = 0; i < 4; i++) {
        char *part = view(3 * PAGE, PROT_READ, MAP_PRIVATE, (7 - 2 * i) * PAGE);
        show(part, 3 * PAGE);
        munmap(part, 3 * PAGE);
    }
    show(view(SIZE, PROT_READ, MAP_PRIVATE, 0), SIZE);
}

static void around_stores(void) {
    make_file();
    char *first = view(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, MIB);
    memset(first, 7, PAGE);
    CHECK(pwrite(file, "written", 7, 2 * MIB) == 7);
    CHECK(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 3 * MIB, MIB / 2) == 0);
    char *all = view(SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, 0);
    all[MIB]++;
    show(first, PAGE);
    show(all, SIZE);
}

static void cut_and_regrown(void) {
    make_file();
    view(PAGE, PROT_READ, MAP_SHARED, 0);
    CHECK(ftruncate(file, MIB + 5) == 0 && ftruncate(file, SIZE) == 0);
    show(view(SIZE, PROT_READ, MAP_PRIVATE, 0), SIZE);
}

static void in_another_process(void) {
    make_file();
    char *first = view(PAGE, PROT_READ, MAP_PRIVATE, 0);
    CHECK(status_of(IN_CHILD(view(2 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED, 0)[0] = 9)) == 0);
    show(first, PAGE);
    show(view(SIZE, PROT_READ, MAP_PRIVATE, 0), SIZE);
}

static void grown(void) {
    for (int way = 0; way < 4; way++) {
        make_file();
        char *part = view(PAGE, PROT_NONE, way & 1 ? MAP_SHARED : MAP_PRIVATE, PAGE);
        if (way & 2)
            unlink("file");
        close(file);
        part = mremap(part, PAGE, 5 * MIB, MREMAP_MAYMOVE);
        CHECK(part != MAP_FAILED && mprotect(part, 5 * MIB, PROT_READ) == 0);
        show(part, SIZE - PAGE);
    }
}

static void doubled(void) {
    make_file();
    char *second = mremap(view(PAGE, PROT_READ, MAP_SHARED, 0), 0, 3 * PAGE, MREMAP_MAYMOVE);
    CHECK(second != MAP_FAILED);
    show(second, 3 * PAGE);
}

static void slid_in_place(void) {
    make_file();
    char *window = view(2 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED, 0);
    for (int i = 1; i < 3; i++) {
        memset(window + MIB, i, PAGE);
        CHECK(mmap(window, 2 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, i * MIB) == window);
        show(window, 2 * MIB);
    }
}

int main(int argc, char **argv) {
    CASE(idle_between_parts);
    CASE(around_stores);
    CASE(cut_and_regrown);
    CASE(in_another_process);
    CASE(grown);
    CASE(doubled);
    CASE(slid_in_place);
}
