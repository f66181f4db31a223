/* Mapping calls that do more or less than their arguments and results say. */
#include "cases.h"
#include <sys/personality.h>
#include <sys/time.h>

enum { MSEAL = 462, DROPPABLE = 8, READ_WRITE = PROT_READ | PROT_WRITE };

static char *filled(int pages) { return memset(map(pages * PAGE, ANONYMOUS, -1), 9, pages * PAGE); }

static volatile int rang;
static void ring(int signal, siginfo_t *info, void *context) { rang = 1; }

/* Has a signal arrive between syscalls, while `work` is being repeated. */
#define UNTIL_A_SIGNAL(work) do { \
        rang = 0, handle(SIGALRM, ring, 0); \
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 3000}}, NULL); \
        for (volatile long lap = 0; !rang; lap++) work; \
    } while (0)

static void failures_that_unmap(void) {
    char *pages = filled(3);
    CHECK(mmap(pages, PAGE, PROT_READ, MAP_SHARED | MAP_FIXED, open("/proc/loadavg", O_RDONLY), 0) == MAP_FAILED);
    char *gone = filled(1);
    munmap(gone, PAGE);
    CHECK(mremap(gone, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages + PAGE) == MAP_FAILED);
    SAY("%d %d %d", touch(pages), touch(pages + PAGE), touch(pages + 2 * PAGE));
}

static void sealed(void) {
    char *pages = filled(3);
    CHECK(mprotect(pages + PAGE, PAGE, PROT_READ) == 0);
    long sealing = syscall(MSEAL, pages + PAGE, PAGE, 0), advising = madvise(pages, 3 * PAGE, MADV_DONTNEED);
    SAY("%ld %ld: %d %d %d", sealing, advising, pages[0], pages[PAGE], pages[2 * PAGE]);
}

static void huge_and_droppable(void) {
    char *huge = mmap(NULL, PAGE, READ_WRITE, ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE, -1, 0);
    SAY("%d", huge == MAP_FAILED ? -1 : touch_to_write(huge + 100 * PAGE));
    char *droppable = mmap(NULL, PAGE, READ_WRITE, DROPPABLE | MAP_ANONYMOUS, -1, 0);
    if (droppable != MAP_FAILED)
        *droppable = 5, touch_to_write(droppable), SAY("%d %d", touch(droppable), *droppable);
}

static void second_view(void) {
    char *first = mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, open("/proc/self/exe", O_RDONLY), 0);
    char *second = mremap(first + PAGE, 0, PAGE, MREMAP_MAYMOVE);
    CHECK(second != MAP_FAILED && !memcmp(first + PAGE, second, PAGE));
}

static int descend(int pages) {
    volatile char frame[PAGE] = {1};
    return pages ? descend(pages - 1) + frame[0] : 0;
}

static void growth_over_freed_room(void) {
    char *below = (char *)((long)__builtin_frame_address(0) & -PAGE) - (1 << 20);
    CHECK(mmap(below, PAGE, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0) == below);
    CHECK(munmap(below - PAGE, 3 * PAGE) == 0);
    SAY("%d", descend(400));
    char *room = map(4 << 20, ANONYMOUS, -1), *top = room + (3 << 20);
    munmap(room, 4 << 20);
    CHECK(mmap(top, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED | MAP_GROWSDOWN, -1, 0) == top);
    CHECK(munmap(top - 4 * PAGE, 4 * PAGE) == 0);
    SAY("%d", touch_to_write(top - PAGE));
}

static int run(char *code) { return *code = 0xc3, status_of(IN_CHILD(((void (*)(void))code)())); }

static void *run_new_memory(void *unused) {
    char *heap = sbrk(2 * PAGE), *changed = mmap(NULL, PAGE, PROT_NONE, ANONYMOUS, -1, 0);
    CHECK(mprotect(changed, PAGE, READ_WRITE) == 0);
    SAY("%d %d %d", run(filled(1)), run(changed), run(heap + PAGE));
    return NULL;
}

static void read_implies_exec(void) {
    run_new_memory(NULL);
    personality(READ_IMPLIES_EXEC);
    join_thread(start_thread(run_new_memory, NULL));
}

static void code_changed_by_another_process(void) {
    int fd = memfd_create("code", 0);
    CHECK(write(fd, "\xb0\x00\xc3", 3) == 3); /* mov al, 0; ret */
    char (*function)(void) = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0);
    for (char value = 0; value < 3; value++) {
        UNTIL_A_SIGNAL(CHECK(function() == value));
        status_of(IN_CHILD(((char *)map(PAGE, MAP_SHARED, fd))[1]++));
    }
}

static void neighbours_move_as_one(void) {
    for (int way = 0; way < 3; way++) {
        char *start = filled(8), *target = filled(8);
        CHECK(munmap(start + 2 * PAGE, (way == 0 ? 6 : 2) * PAGE) == 0);
        UNTIL_A_SIGNAL((void)0);
        CHECK(mmap(start + 2 * PAGE, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
        start[2 * PAGE] = 4;
        int flags[] = {0, MREMAP_MAYMOVE, MREMAP_MAYMOVE | MREMAP_FIXED};
        char *moved = mremap(start, 3 * PAGE, 6 * PAGE, flags[way], target);
        CHECK(moved != MAP_FAILED);
        SAY("%d: %d %d %d", moved == start, moved[0], moved[2 * PAGE], moved[5 * PAGE]);
    }
}

int main(int argc, char **argv) {
    CASE(failures_that_unmap);
    CASE(sealed);
    CASE(huge_and_droppable);
    CASE(second_view);
    CASE(growth_over_freed_room);
    CASE(read_implies_exec);
    CASE(code_changed_by_another_process);
    CASE(neighbours_move_as_one);
}
