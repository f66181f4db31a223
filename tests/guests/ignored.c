/* Ignored signals wake a traced thread. No call may show it. */
#include "guest.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { WAIT_MS = 120, SIZE = 1 << 20 };

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* The signals never stop, so a wait that began afresh each time would never end. */
#define RUNS_ITS_TIME(expected, call) do { \
        long start = milliseconds(); \
        CHECK((call) == expected && milliseconds() - start >= WAIT_MS - 1); \
        SAY("%s", #call); \
    } while (0)

static pid_t drain(int *ends) {
    pid_t child = fork();
    if (child == 0) {
        static char buffer[32 << 10];
        long total = 0;
        close(ends[1]);
        for (long got; (got = read(ends[0], buffer, sizeof buffer)) > 0; total += got, usleep(1000))
            for (long index = 0; index < got; index++)
                CHECK(buffer[index] == (char)((total + index) % SIZE % 251));
        _exit(total / SIZE);
    }
    return child;
}

static void *idle(void *unused) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    pause();
    return NULL;
}

int main(int count, char **arguments) {
    signal(SIGUSR1, SIG_IGN);
    pid_t parent = getpid(), sender = fork();
    if (sender == 0) {
        for (int lap = 0; kill(parent, lap % 2 ? SIGWINCH : SIGUSR1) == 0; lap++)
            usleep(3000);
        _exit(0);
    }
    if (count > 1)
        start_thread(idle, NULL);

    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR2);
    struct timespec wait = {0, WAIT_MS * 1000000};
    struct epoll_event event;
    int epoll = epoll_create1(0);
    RUNS_ITS_TIME(0, ppoll(NULL, 0, &wait, &set));
    RUNS_ITS_TIME(0, poll(NULL, 0, WAIT_MS));
    RUNS_ITS_TIME(0, nanosleep(&wait, &(struct timespec){}));
    RUNS_ITS_TIME(0, epoll_wait(epoll, &event, 1, WAIT_MS));
    RUNS_ITS_TIME(0, epoll_pwait(epoll, &event, 1, WAIT_MS, &set));
    RUNS_ITS_TIME(-1, sigtimedwait(&set, NULL, &wait));
    CHECK(errno == EAGAIN);

    static char data[SIZE];
    for (int index = 0; index < SIZE; index++)
        data[index] = index % 251;
    for (int is_socket = 0; is_socket < 2; is_socket++) {
        int ends[2];
        CHECK((is_socket ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) == 0);
        pid_t reader = drain(ends);
        struct iovec parts[] = {{data, SIZE / 2}, {data, 0}, {data + SIZE / 2, SIZE / 2}};
        SAY("wrote %ld", write(ends[1], data, SIZE));
        SAY("wrote %ld", writev(ends[1], parts, 3));
        close(ends[1]);
        SAY("read %d MiB", status_of(reader));
    }
    kill(sender, SIGKILL);
    return status_of(sender) != 128 + SIGKILL;
}
