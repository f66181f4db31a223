/* What a mapping shows of a file that changes. */
#include "cases.h"
#include <sched.h>
#include <sys/mount.h>
#include <sys/shm.h>
#include <sys/stat.h>

static int file_with(const char *text) {
    int fd = open(".", O_TMPFILE | O_RDWR, 0600);
    CHECK(write(fd, text, strlen(text)) > 0);
    return fd;
}

static void copied_without_a_store(void) {
    enum { POPULATE_WRITE = 23 };
    int fd = file_with("a");
    char *plain = map(PAGE, MAP_PRIVATE, fd), *populated = map(PAGE, MAP_PRIVATE | MAP_POPULATE, fd);
    char *locked = map(PAGE, MAP_PRIVATE, fd), *advised = map(PAGE, MAP_PRIVATE, fd);
    CHECK(pwrite(fd, "b", 1, 0) == 1 && mlock(locked + 1, 1) == 0);
    *(char *)map(PAGE, MAP_SHARED, fd) = 'c';
    madvise(advised, PAGE, POPULATE_WRITE);
    CHECK(mlockall(MCL_FUTURE) == 0);
    char *later = map(PAGE, MAP_PRIVATE, fd);
    CHECK(pwrite(fd, "d", 1, 0) == 1);
    SAY("%c%c%c%c%c", *plain, *populated, *locked, *advised, *later);
}

static void stores_past_the_end(void) {
    for (int way = 0; way < 5; way++) {
        int fd = file_with("short");
        volatile char *page = map(PAGE, MAP_SHARED, fd);
        page[50] = page[3000] = 1;
        CHECK(0 <= (way == 0   ? ftruncate(fd, 60)
                    : way == 1 ? pwrite(fd, "x", 1, 2 * PAGE)
                    : way == 2 ? fallocate(fd, 0, 0, PAGE)
                    : way == 3 ? msync((void *)page, PAGE, MS_SYNC)
                               : fdatasync(fd)));
        SAY("%d %d", page[50], page[3000]);
    }
}

static void new_times_and_links(void) {
    int fd = open("kept", O_RDWR | O_CREAT, 0600);
    CHECK(write(fd, "1", 1) == 1);
    char *first = map(PAGE, MAP_PRIVATE, fd);
    CHECK(fchmod(fd, 0700) == 0 && unlink("kept") == 0);
    char *second = map(PAGE, MAP_PRIVATE, fd);
    CHECK(pwrite(fd, "2", 1, 0) == 1 && futimens(fd, NULL) == 0);
    SAY("%c%c", *first, *second);
}

/* Each file is first mapped while another process is writing to it as fast as it can. */
static void first_mappings_race_with_writes(void) {
    for (int round = 0; round < 40; round++) {
        int fd = file_with("12345678");
        pid_t writer = IN_CHILD(for (long n = 0; n < 400; n++) pwrite(fd, &n, 8, round % 2 ? 8 * n : 0));
        usleep(round * 20);
        volatile long *word = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);
        status_of(IN_CHILD(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0)));
        syscall(SYS_getpid, *word);
        CHECK(status_of(writer) == 0 && word[round % 2 ? 399 : 0] == 399);
        munmap((void *)word, PAGE), close(fd);
    }
}

/* The rest are run only by name. */
static void overlay(void) {
    CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 || (SAY("no namespaces"), _exit(0), 0));
    const char *maps[] = {"/proc/self/setgroups", "/proc/self/uid_map", "/proc/self/gid_map"};
    for (int index = 0; index < 3; index++)
        dprintf(open(maps[index], O_WRONLY), index ? "0 %s 1" : "deny", getenv(index == 1 ? "USER_ID" : "GROUP_ID"));
    CHECK(mount("none", "/tmp", "tmpfs", 0, NULL) == 0 && chdir("/tmp") == 0);
    CHECK(!mkdir("lower", 0700) && !mkdir("upper", 0700) && !mkdir("work", 0700) && !mkdir("both", 0700));
    CHECK(write(creat("lower/file", 0600), "lower", 5) == 5);
    if (mount("none", "both", "overlay", 0, "lowerdir=lower,upperdir=upper,workdir=work"))
        SAY("no namespaces"), _exit(0);
    char *early = map(PAGE, MAP_PRIVATE, open("both/file", O_RDONLY));
    int fd = open("both/file", O_RDWR | O_TRUNC);
    CHECK(write(fd, "upper", 5) == 5);
    char *late = map(PAGE, MAP_PRIVATE, fd);
    CHECK(pwrite(fd, "U", 1, 0) == 1);
    SAY("%s %s", early, late);
}

/* Shares memory with a recorded copy of itself, and changes it once that is using it. With `early`,
   that has unmapped it by then. */
static int be_outsider(char *way, char *when, char **recorder) {
    int ready[2], done[2], fd = memfd_create("shared", 0), segment = shmget(IPC_PRIVATE, PAGE, 0600);
    CHECK(!pipe(ready) && !pipe(done) && !ftruncate(fd, PAGE));
    char *memory = !strcmp(way, "segment") ? shmat(segment, NULL, 0) : map(PAGE, MAP_SHARED, fd), text[99];
    shmctl(segment, IPC_RMID, NULL);
    sprintf(text, "%d %d %d %d %s", ready[1], done[0], fd, strcmp(way, "segment") ? -1 : segment, when);
    pid_t child = IN_CHILD(setenv("INSIDE", text, 1), execvp(*recorder, recorder));
    CHECK(read(ready[0], text, 1) == 1);
    if (!strcmp(way, "write"))
        CHECK(pwrite(fd, "!", 1, 0) == 1);
    else
        *memory = '!';
    CHECK(write(done[1], "", 1) == 1);
    return status_of(child);
}

static int be_insider(char *text) {
    int ready, done, fd, segment;
    char when[9];
    CHECK(sscanf(text, "%d %d %d %d %8s", &ready, &done, &fd, &segment, when) == 5);
    char *memory = segment < 0 ? map(PAGE, MAP_SHARED, fd) : shmat(segment, NULL, 0);
    memory[1] = 1;
    if (!strcmp(when, "early"))
        CHECK((segment < 0 ? munmap(memory, PAGE) : shmdt(memory)) == 0);
    CHECK(write(ready, "", 1) == 1 && read(done, text, 1) == 1);
    if (!strcmp(when, "unmapped"))
        CHECK((segment < 0 ? munmap(memory, PAGE) : shmdt(memory)) == 0);
    if (!strcmp(when, "exec"))
        execlp("true", "true", NULL);
    return 0;
}

int main(int argc, char **argv) {
    if (getenv("INSIDE"))
        return be_insider(getenv("INSIDE"));
    if (argc > 3)
        return be_outsider(argv[1], argv[2], argv + 3);
    CASE(copied_without_a_store);
    CASE(stores_past_the_end);
    CASE(new_times_and_links);
    CASE(first_mappings_race_with_writes);
    if (argc > 1)
        CASE(overlay);
}
