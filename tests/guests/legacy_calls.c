/* `int 0x80` and the vsyscall page, where the kernel has them. */
#include "guest.h"
#include <sys/time.h>

static long i386(long number, long first, long second, long third) {
    long kept = second;
    asm volatile("int $0x80" : "+a"(number), "+c"(kept) : "b"(first), "d"(third) : "memory");
    CHECK(kept == second);
    return number;
}

static void ignore(int signal, siginfo_t *info, void *context) {}

static void *feed(void *fd) {
    usleep(50000);
    CHECK(write(*(int *)fd, "late\n", 5) == 5);
    return NULL;
}

static void interrupts(void) {
    char *low = map(PAGE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1);
    int *fds = (int *)(low + 64);
    CHECK(i386(20, 0, 0, 0) == getpid());
    CHECK(i386(42, (long)fds, 0, 0) == 0);
    handle(SIGALRM, ignore, SA_RESTART);
    ualarm(10000, 0);
    pthread_t feeder = start_thread(feed, fds + 1);
    CHECK(i386(3, fds[0], (long)low, 64) == 5);
    join_thread(feeder);
    CHECK(i386(4, 1, (long)low, 5) == 5);
    CHECK(i386(6, 999, 0, 0) == -EBADF);
    i386(252, 3, 0, 0);
}

static void vsyscalls(void) {
    struct timeval now = {0};
    time_t seconds = 0;
    unsigned core = -1;
    CHECK(((long (*)(void *, void *))0xffffffffff600000)(&now, NULL) == 0);
    CHECK(((long (*)(void *))0xffffffffff600400)(&seconds) == seconds);
    CHECK(((long (*)(void *, void *, void *))0xffffffffff600800)(&core, NULL, NULL) == 0);
    CHECK(labs(now.tv_sec - seconds) < 60 && labs(time(NULL) - seconds) < 60 && core < 8192);
    _exit(4);
}

int main(void) {
    void (*ways[])(void) = {interrupts, vsyscalls};
    for (int way = 0; way < 2; way++) {
        pid_t child = fork();
        if (child == 0)
            ways[way]();
        int status = status_of(child);
        CHECK(status != 99);
        SAY("status %d", status);
    }
}
