/* Advice, protections, growth and limits. */
#include "cases.h"
#include <sys/shm.h>

enum { GUARD_INSTALL = 102 };
#define ERROR(call) ((call) == -1 ? errno : 0)

static char *filled(int pages) { return memset(map(pages * PAGE, ANONYMOUS, -1), 9, pages * PAGE); }

static void fork_advice(void) {
    char *pages = filled(4);
    CHECK(madvise(pages, 2 * PAGE, MADV_DONTFORK) == 0 && madvise(pages + PAGE, PAGE, MADV_DOFORK) == 0);
    CHECK(madvise(pages + 2 * PAGE, 2 * PAGE, MADV_WIPEONFORK) == 0);
    CHECK(madvise(pages + 3 * PAGE, PAGE, MADV_KEEPONFORK) == 0);
    for (int page = 0; page < 4; page++)
        SAY("%d here, %d in a child", pages[page * PAGE], touch(pages + page * PAGE));
}

static void guards(void) {
    char *page = filled(1);
    int error = ERROR(madvise(page, PAGE, GUARD_INSTALL));
    SAY("error %d, touch %d", error, touch(page));
}

static void partial_failures(void) {
    char *pages = filled(4);
    munmap(pages + 2 * PAGE, PAGE);
    FAILS_WITH(ENOMEM, mprotect(pages + PAGE, 3 * PAGE, PROT_READ));
    SAY("%d %d %d", touch_to_write(pages), touch_to_write(pages + PAGE), touch_to_write(pages + 3 * PAGE));

    pages = filled(3);
    CHECK(mlock(pages + PAGE, PAGE) == 0);
    FAILS_WITH(EINVAL, madvise(pages, 3 * PAGE, MADV_DONTNEED));
    SAY("%d %d %d", pages[0], pages[PAGE], pages[2 * PAGE]);

    pages = filled(2);
    mmap(pages, PAGE, PROT_READ | PROT_WRITE, SHARED | MAP_FIXED, -1, 0), pages[0] = 9;
    FAILS_WITH(EINVAL, madvise(pages, 2 * PAGE, MADV_REMOVE));
    SAY("%d %d", pages[0], pages[PAGE]);
}

static void freeing(void) {
    char *pages = filled(1), *file = map(PAGE, MAP_PRIVATE, open("/proc/self/exe", O_RDONLY));
    file[0] = 1;
    for (int round = 0; round < 3; round++) {
        CHECK(madvise(pages, PAGE, MADV_FREE) == 0 && (pages[0] == 0 || pages[0] == 9));
        FAILS_WITH(EINVAL, madvise(file, PAGE, MADV_FREE));
    }
    SAY("%d", file[0]);
}

static void growing_down(void) {
    char *room = map(8 << 20, ANONYMOUS, -1), *top = room + (7 << 20);
    munmap(room, 8 << 20);
    CHECK(mmap(top, PAGE, PROT_READ | PROT_WRITE, ANONYMOUS | MAP_FIXED | MAP_GROWSDOWN, -1, 0) == top);
    for (int page = 0; page < 20; page++)
        ((volatile char *)top)[-page * PAGE] = page;
    CHECK(mprotect(top, PAGE, PROT_READ | PROT_GROWSDOWN) == 0);
    SAY("%d %d", top[-19 * PAGE], touch_to_write(top - 10 * PAGE));
}

static int descend(int kilobytes, int run_code) {
    volatile char frame[1000] = {0xc3};
    if (!kilobytes && run_code)
        ((void (*)(void))frame)();
    return kilobytes ? descend(kilobytes - 1, run_code) + frame[1] : 0;
}

static void executable_stack(void) {
    char *page = (char *)((long)__builtin_frame_address(0) & -PAGE);
    CHECK(mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC | PROT_GROWSDOWN) == 0);
    descend(10, 1), descend(1000, 1);
}

static void stack_limits(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_STACK, &limit);
    for (int megabytes = 1; megabytes <= 16; megabytes *= 16) {
        limit.rlim_cur = megabytes << 20;
        int error = ERROR(setrlimit(RLIMIT_STACK, &limit));
        int within = status_of(IN_CHILD(descend(megabytes * 800, 0)));
        SAY("%d: %d, %d", error, within, status_of(IN_CHILD(descend(megabytes * 1200, 0))));
    }
}

static void address_space_limit(void) {
    struct rlimit limit = {200 << 20, 300 << 20};
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0 && syscall(SYS_getrlimit, RLIMIT_AS, &limit) == 0);
    SAY("%lu %lu", limit.rlim_cur, limit.rlim_max);
    map(100 << 20, ANONYMOUS, -1);
    FAILS_WITH(ENOMEM, mmap(NULL, 150 << 20, PROT_READ, ANONYMOUS, -1, 0));
    execlp("sh", "sh", "-c", "ulimit -v", NULL);
}

static void locking(void) {
    char *page = filled(1);
    int error = ERROR(mlockall(MCL_CURRENT | MCL_FUTURE));
    SAY("%d %d %d", error, ERROR(madvise(page, PAGE, MADV_DONTNEED)), ERROR(madvise(filled(1), PAGE, MADV_DONTNEED)));
}

static void without_vdso(void) {
    char line[300];
    unsigned long start, end;
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, "[vdso]") && sscanf(line, "%lx-%lx", &start, &end) == 2)
            munmap((void *)start, end - start);
    SAY("child: %d", status_of(IN_CHILD(_exit(5))));
}

/* Run only by name. */
static void sparse(void) {
    const long size = 1L << 40;
    int fd = open("sparse", O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(fd, size) == 0);
    int segment = shmget(IPC_PRIVATE, size / 16, 0600 | SHM_NORESERVE);
    char *all[] = {map(size, ANONYMOUS | MAP_NORESERVE, -1), map(size, SHARED | MAP_NORESERVE, -1),
                   map(size, MAP_SHARED, fd), shmat(segment, NULL, 0)};
    shmctl(segment, IPC_RMID, NULL);
    for (int kind = 0; kind < 4; kind++)
        all[kind][size / 32] = 1 + kind;
    pid_t child = IN_CHILD(for (volatile char *byte = all[1];; ++*byte));
    usleep(50000);
    kill(child, SIGKILL), status_of(child);
    CHECK(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, size) == 0);
    for (int kind = 0; kind < 4; kind++)
        SAY("%d %d", all[kind][size / 32], all[kind][size / 64]);
}

int main(int argc, char **argv) {
    CASE(fork_advice);
    CASE(guards);
    CASE(partial_failures);
    CASE(freeing);
    CASE(growing_down);
    CASE(executable_stack);
    CASE(stack_limits);
    CASE(address_space_limit);
    CASE(locking);
    CASE(without_vdso);
    if (argc > 1)
        CASE(sparse);
}
