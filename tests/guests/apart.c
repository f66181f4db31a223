/* Looks for another process's data in the recorder's memory, and scribbles over that memory. */
#include "guest.h"
#include <sys/random.h>
#include <sys/resource.h>

enum { SECRET = 24 };

/* Calls `visit` for each piece of shared memory that is the recorder's. */
static void each_piece(void (*visit)(unsigned char *, size_t)) {
    char line[512], rights[5];
    unsigned long start, end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %4s", &start, &end, rights) == 3 && start >> 36 == 0x551 && rights[3] == 's')
            visit((unsigned char *)start, end - start);
    fclose(maps);
}

/* The searcher knows the secret only inverted, so that it cannot find its own copy. */
static unsigned char inverted[SECRET];
static int found, pieces;

static void search(unsigned char *memory, size_t length) {
    pieces++;
    for (size_t at = 0; at + SECRET <= length; at++) {
        int same = 0;
        while (same < SECRET && (memory[at + same] ^ inverted[same]) == 255)
            same++;
        found |= same == SECRET;
    }
}

static void *idle(void *nothing) {
    pause();
    return nothing;
}

/* The secret passes through the log, the thread's scratch space, and the space for large calls. */
static void read_secret(void) {
    static unsigned char large[1 << 20];
    unsigned char secret[SECRET];
    int ends[2];
    CHECK(pipe(ends) == 0 && getrandom(secret, SECRET, 0) == SECRET);
    for (int round = 0; round < 4; round++) {
        CHECK(write(ends[1], secret, SECRET) == SECRET);
        CHECK(read(ends[0], large, round == 3 ? sizeof large : SECRET) == SECRET);
    }
    for (int at = 0; at < SECRET; at++)
        inverted[at] = secret[at] ^ 255;
}

static int finds_secret(void) {
    found = pieces = 0;
    each_piece(search);
    CHECK(pieces > 1);
    return found;
}

static void secrets(void) {
    int ends[2];
    /* This keeps all the processes in one group. */
    map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    start_thread(idle, NULL);
    CHECK(pipe(ends) == 0);
    pid_t earlier = fork();
    if (earlier == 0)
        _exit(read(ends[0], inverted, SECRET) != SECRET || finds_secret());
    read_secret();
    pid_t later = fork();
    if (later == 0)
        _exit(finds_secret());
    CHECK(write(ends[1], inverted, SECRET) == SECRET);
    SAY("earlier child %d, later child %d", status_of(earlier), status_of(later));
    SAY("itself %d", finds_secret());
    CHECK(setuid(getuid()) == 0);
    SAY("after setuid %d", finds_secret());
}

static unsigned seed;

/* Most of what is in use lies at the start of the commons, or at the start of their groups. */
static void scribble(unsigned char *memory, size_t length) {
    static const size_t places[][2] = {{0, 32}, {32800, 64}, {98368, 128}, {98368, 4096}, {0, 1 << 20}};
    for (int count = 0; count < 12; count++) {
        const size_t *place = places[rand_r(&seed) % 5];
        size_t at = (place[0] + rand_r(&seed) % place[1]) % length & ~3;
        *(volatile unsigned *)(memory + at) = rand_r(&seed) % 3 ? rand_r(&seed) % 16 : rand_r(&seed);
    }
}

static void *echo(void *ends) {
    for (int value; read(((int *)ends)[0], &value, 4) == 4 && value >= 0;)
        CHECK(write(((int *)ends)[3], &value, 4) == 4);
    return NULL;
}

/* The child may come to any end, but its parent must not notice. */
static void scribbled(void) {
    int ends[4], sum = 0;
    CHECK(pipe(ends) == 0 && pipe(ends + 2) == 0);
    if (seed % 2)
        map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    pid_t child = fork();
    if (child == 0) {
        for (int round = 0; round < 20; round++)
            each_piece(scribble), usleep(500);
        _exit(0);
    }
    pthread_t other = start_thread(echo, ends);
    for (int value = 0, back; value < 300; value++, sum += back) {
        CHECK(write(ends[1], &value, 4) == 4 && read(ends[2], &back, 4) == 4);
        if (value % 30 == 0)
            SAY("%d", sum), usleep(2000);
    }
    CHECK(write(ends[1], &(int){-1}, 4) == 4);
    join_thread(other);
    kill(child, SIGKILL);
    status_of(child);
    SAY("sum %d", sum);
}

static void limits(void) {
    struct rlimit limit;
    pthread_attr_t small;
    pthread_t thread;
    CHECK(getrlimit(RLIMIT_AS, &limit) == 0);
    SAY("started with %ld", (long)limit.rlim_cur);
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 64 << 10) == 0);
    for (int count = 0; count < 50; count++)
        CHECK(pthread_create(&thread, &small, idle, NULL) == 0);
    /* A child is recorded even if its parent has no descriptor to spare. */
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = 16;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    while (dup(0) >= 0)
        ;
    pid_t child = fork();
    if (child == 0)
        _exit(dup(0) == -1 ? 4 : 5);
    SAY("child %d", status_of(child));
}

int main(int count, char **words) {
    if (strcmp(words[1], "secrets") == 0)
        secrets();
    else if (strcmp(words[1], "limits") == 0)
        limits();
    else
        seed = atoi(words[1]), scribbled();
}
