/* A large heap of which little changes, but in every way that a record of written pages could miss. It
 * also maps a file part by part, takes the place of the recorder's stubs, and runs an rdtsc that gets one.
 * It ends once the file `stop` exists. */
#include "guest.h"

enum { PAGES = 9 << 10, HOT_PAGES = 96, FILE_PAGES = 64 };

static uint64_t state = 1;
static uint64_t next(void) { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 16; }

static void fill(uint64_t *words, size_t bytes) {
    for (size_t at = 0; at < bytes / 8; at++) words[at] = next() * state;
}

static void change(char *page, char *other, int file) {
    switch (next() % 8) {
    case 0: CHECK(madvise(page, PAGE, MADV_DONTNEED) == 0); break;
    case 1: CHECK(madvise(page, PAGE, MADV_DONTNEED) == 0 && *(volatile char *)page == 0); break;
    case 2: CHECK(mprotect(page, PAGE, PROT_READ | PROT_WRITE) == 0 && pread(file, page + 8, 99, next() % PAGE) == 99); break;
    case 3: CHECK(mprotect(page, PAGE, PROT_READ) == 0); break;
    case 4: CHECK(mmap(page, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page); break;
    case 5:
        CHECK(mremap(page, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, other) == other);
        CHECK(mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
        break;
    default:
        CHECK(mprotect(page, PAGE, PROT_READ | PROT_WRITE) == 0);
        fill((uint64_t *)page, PAGE);
        CHECK(next() % 2 || mprotect(page, PAGE, PROT_READ) == 0);
    }
}

/* Natively there is no such mapping. */
static void map_over_stubs(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512], *start, *end, *stubs = 0;
    while (maps && fgets(line, sizeof line, maps))
        if (sscanf(line, "%p-%p", (void **)&start, (void **)&end) == 2 && end - start == 16 * PAGE &&
            strstr(line, "r-xp 00000000 00:00 0") && !strchr(line, '['))
            stubs = start;
    CHECK(maps && fclose(maps) == 0);
    CHECK(!stubs || mmap(stubs, 16 * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == stubs);
}

int main(void) {
    char *heap = map(PAGES * PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1), *windows[2] = {0};
    fill((uint64_t *)heap, PAGES * PAGE);
    int file = open("parts", O_RDONLY);
    CHECK(file >= 0 && mmap(0, PAGE, PROT_READ, MAP_PRIVATE, file, 0) != MAP_FAILED);
    map_over_stubs();
    for (unsigned round = 0; access("stop", F_OK); round++) {
        unsigned hot = next() % HOT_PAGES;
        change(heap + hot * PAGE, heap + (hot + 1) % HOT_PAGES * PAGE, file);
        // Each of these stays as it is for long after those that were stored with it have changed.
        heap[(HOT_PAGES + round % 512) * PAGE]++;

        char **window = &windows[round % 2];
        CHECK(!*window || munmap(*window, PAGE) == 0);
        *window = mmap(0, PAGE, PROT_READ, MAP_PRIVATE, file, next() % FILE_PAGES * PAGE);
        uint64_t sum = **window + __builtin_ia32_rdtsc();
        for (int page = 0; page < HOT_PAGES + 512; page++) sum = sum * 3 + heap[page * PAGE + 8];
        SAY("round %u %lx", round, sum);
        usleep(4000);
    }
}
