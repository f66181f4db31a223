/* Makes random mapping calls in a small region, many of which fail, and after each tries some pages
   against what /proc/self/maps says of them. That text is recorded, so in replay it is the replayed
   address space that is tried against the kernel's list of then. The argument is the seed. */
#include "guest.h"
#include <setjmp.h>

enum { PAGES = 24, CALLS = 150, FILE_PAGES = 3 * PAGES };

static char *const region = (char *)0x300000000;
static sigjmp_buf back;
static uint64_t sum;
static int files[3];

#define ONE_OF(...) ({ int all_[] = {__VA_ARGS__}; all_[random() % (sizeof all_ / sizeof *all_)]; })

static void escape(int signal, siginfo_t *info, void *context) { siglongjmp(back, signal); }

/* The signal that an access raises, if any. */
static int try(volatile char *byte, int stores) {
    int signal = sigsetjmp(back, 0);
    if (!signal)
        sum = sum * 31 + (stores ? ++*byte : *byte);
    return signal;
}

static void compare(int first, int count) {
    char rights[PAGES][5] = {}, line[512], flags[5];
    uintptr_t start, end, base = (uintptr_t)region;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps) && sscanf(line, "%lx-%lx %4s", &start, &end, flags) == 3)
        for (int page = 0; page < PAGES; page++)
            if (start <= base + page * PAGE && base + page * PAGE < end)
                strcpy(rights[page], flags);
    fclose(maps);
    for (int page = first; page < first + count && page < PAGES; page++) {
        int may_write = rights[page][1] == 'w', may_read = may_write || rights[page][0] == 'r';
        CHECK((try(region + page * PAGE, 0) != SIGSEGV) == may_read);
        if (may_read && (!may_write || random() % 2))
            CHECK((try(region + page * PAGE, 1) != SIGSEGV) == may_write);
    }
}

static long make_call(char *start, long length, char *other) {
    int protection = ONE_OF(PROT_NONE, PROT_READ, PROT_WRITE, PROT_READ | PROT_WRITE, PROT_READ | PROT_WRITE);
    int flags = ONE_OF(MAP_PRIVATE, MAP_PRIVATE, MAP_SHARED) | ONE_OF(0, MAP_ANONYMOUS) | ONE_OF(0, 0, MAP_POPULATE);
    char byte = random();
    switch (random() % 12) {
    case 0 ... 3:
        flags |= ONE_OF(MAP_FIXED, MAP_FIXED, MAP_FIXED_NOREPLACE);
        return (long)mmap(start, length, protection, flags, files[random() % 3], random() % PAGES * PAGE);
    case 4:
        return munmap(start, length);
    case 5 ... 6:
        return mprotect(start, length, protection);
    case 7:
        return madvise(start, length, ONE_OF(MADV_DONTNEED, MADV_REMOVE, MADV_FREE, 23 /* POPULATE_WRITE */));
    case 8:
        return (long)mremap(start, length, random() % 6 * PAGE, 0);
    case 9:
        flags = MREMAP_MAYMOVE | MREMAP_FIXED | ONE_OF(0, 0, MREMAP_DONTUNMAP);
        return (long)mremap(start, ONE_OF(length, length, 0), ONE_OF(length, length, PAGE, 5 * PAGE), flags, other);
    case 10:
        return random() % 2 ? mlock(start, length) : munlock(start, length);
    default:
        return pwrite(files[0], &byte, 1, random() % PAGES * PAGE);
    }
}

int main(int argc, char **argv) {
    srandom(atoi(argv[1]));
    handle(SIGSEGV, escape, SA_NODEFER), handle(SIGBUS, escape, SA_NODEFER);
    files[0] = open("file", O_RDWR | O_CREAT | O_TRUNC, 0600), files[1] = open("file", O_RDONLY);
    /* Mapping this one fails late. */
    files[2] = open("/proc/loadavg", O_RDONLY);
    CHECK(ftruncate(files[0], FILE_PAGES * PAGE) == 0);
    for (int call = 1; call <= CALLS; call++) {
        int first = random() % PAGES, other = random() % PAGES;
        long length = random() % 5 * PAGE + ONE_OF(0, 0, 1);
        long result = make_call(region + first * PAGE + (random() % 20 == 0), length, region + other * PAGE);
        compare(first, length / PAGE + 1), compare(other, 1);
        if (call % 50 == 0)
            compare(0, PAGES);
        SAY("%d: %ld %lx", call, result == -1 ? -errno : result, sum);
    }
}
