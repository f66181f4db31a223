/* storage KIND AMOUNT: works with many mappings, large files or much data. */
#include "guest.h"
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>

enum { MIB = 1 << 20, WRITABLE = PROT_READ | PROT_WRITE };

static char block[MIB];
static uint64_t state = 1, sum;

static void scramble(void *memory, size_t size) {
    for (size_t word = 0; word < size / 8; word++)
        ((uint64_t *)memory)[word] = state = state * 6364136223846793005 + 1442695040888963407;
}

/* A file with no name, in the directory `$FOLDER` or else the current one. */
static int new_file(long mebibytes) {
    int file = open(getenv("FOLDER") ?: ".", O_TMPFILE | O_RDWR, 0600);
    for (long i = 0; i < mebibytes; i++) {
        scramble(block, MIB);
        CHECK(write(file, block, MIB) == MIB);
    }
    return file;
}

static char *view(void *place, size_t length, int protection, int flags, int file, off_t offset) {
    char *memory = mmap(place, length, protection, flags, file, offset);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void mappings(long count) {
    int file = open("/proc/self/exe", O_RDONLY);
    char **views = calloc(count, sizeof *views);
    for (long i = 0; i < count; i++)
        views[i] = view(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    for (long i = 0; i < count; i++) {
        sum += views[i][1];
        CHECK(munmap(views[i], PAGE) == 0);
    }
}

/* Keeps every other page of a file mapped, while it flushes them and appends to the file. */
static void pages(long count) {
    int file = new_file(count * 2 * PAGE / MIB + 1);
    for (long i = 0; i < count; i++) {
        char *page = view(NULL, PAGE, WRITABLE, MAP_SHARED, file, i * 2 * PAGE);
        sum += page[i % PAGE]++;
        CHECK(msync(page, PAGE, MS_ASYNC) == 0 && write(file, "more", 4) == 4);
    }
}

static void windows(long mebibytes) {
    int file = new_file(0);
    for (long i = 0; i < mebibytes; i++) {
        CHECK(ftruncate(file, (i + 1) * MIB) == 0);
        char *window = view(NULL, MIB, WRITABLE, MAP_SHARED, file, i * MIB);
        scramble(window, MIB);
        sum += window[i];
        CHECK(munmap(window, MIB) == 0);
    }
}

/* Maps files of 3 MiB, one at a time. Every other one goes with the reservation that it lies in. */
static void files(long count) {
    for (long i = 0; i < count; i++) {
        char *room = view(NULL, 5 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        int file = new_file(3), flags = MAP_FIXED | (i % 3 ? MAP_PRIVATE : MAP_SHARED);
        sum += view(room + MIB, 3 * MIB, WRITABLE, flags, file, 0)[i];
        close(file);
        CHECK((i % 2 ? munmap(room, 5 * MIB) : munmap(room + MIB, 3 * MIB)) == 0);
    }
}

static void one_page(long mebibytes) {
    sum += view(NULL, PAGE, WRITABLE, MAP_SHARED, new_file(mebibytes), MIB)[7];
}

static void await_go(void) {
    SAY("ready");
    close(open("go", O_RDONLY));
}

/* Takes in data by small reads and by a large one. */
static void flood(long mebibytes) {
    static char large[3 * MIB];
    int zeros = open("/dev/zero", O_RDONLY);
    await_go();
    for (long i = 0; i < mebibytes * 16; i++)
        CHECK(read(zeros, block, MIB / 16) == MIB / 16);
    CHECK(getrandom(large, sizeof large, 0) == sizeof large);
    sum += large[MIB];
}

static void *go_on(void *unused) {
    for (int i = 0; i < 100; i++)
        usleep(1000);
    SAY("the other thread went on");
    return NULL;
}

static void mapper(long mebibytes) {
    int file = new_file(mebibytes);
    await_go();
    pthread_t other = start_thread(go_on, NULL);
    sum += view(NULL, mebibytes * MIB, WRITABLE, MAP_SHARED, file, 0)[MIB];
    join_thread(other);
}

static long resident_mebibytes(void) {
    long pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    CHECK(fscanf(statm, "%*d %ld", &pages) == 1);
    fclose(statm);
    return pages * PAGE / MIB;
}

static int sockets[2];

static void *send_for_ever(void *unused) {
    for (;;)
        CHECK(write(sockets[1], block, MIB) > 0);
}

static void large_reads(long mebibytes) {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    start_thread(send_for_ever, NULL);
    long size = mebibytes * MIB;
    char *buffer = map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    CHECK(recv(sockets[0], buffer, size / 3, MSG_WAITALL) == size / 3);
    CHECK(resident_mebibytes() < mebibytes / 3 + 12);
    CHECK(read(open("/dev/zero", O_RDONLY), buffer, size) == size);
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_maxrss / 1024 < mebibytes * 3 / 2);
}

/* Workers read a shared table, and are killed while they count in it, with or without syscalls. */
static void killed(long count) {
    enum { WORDS = MIB };
    volatile uint64_t *table = map(WORDS * 8, MAP_SHARED | MAP_ANONYMOUS, -1);
    scramble((void *)table, WORDS * 8);
    for (long i = 0; i < count; i++) {
        pid_t worker = fork();
        if (worker == 0) {
            for (long word = 0; word < WORDS; word += PAGE / 8)
                sum += table[word];
            timer_t timer;
            struct sigevent death = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
            CHECK(timer_create(CLOCK_MONOTONIC, &death, &timer) == 0 && getppid() > 0);
            timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 5000000}, NULL);
            for (;; table[i]++)
                if (i % 2)
                    getppid();
        }
        CHECK(status_of(worker) == 128 + SIGKILL);
        sum += table[i];
    }
}

#define KIND(name) {#name, name}

int main(int argc, char **argv) {
    static const struct { const char *name; void (*run)(long); } kinds[] = {
        KIND(mappings), KIND(pages), KIND(windows), KIND(files), KIND(one_page),
        KIND(flood), KIND(mapper), KIND(large_reads), KIND(killed),
    };
    CHECK(argc == 3);
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (strcmp(argv[1], kinds[i].name) == 0) {
            kinds[i].run(atol(argv[2]));
            SAY("done %lu", sum);
            return 0;
        }
    }
    return 2;
}
