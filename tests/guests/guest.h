/* What the guests share. A guest checks what it can itself, and prints what replay must repeat. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096 };

#define CHECK(condition) check(condition, #condition, __LINE__)
#define FAILS_WITH(error, call) CHECK((long)(call) == -1 && errno == (error))
/* Prints at once, so that a fork or a crash neither repeats nor loses the line. No other thread's gets into it. */
#define SAY(...) (flockfile(stdout), printf(__VA_ARGS__), putchar('\n'), funlockfile(stdout), fflush(stdout))

static inline void check(_Bool holds, const char *condition, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s is false (errno %d)\n", line, condition, errno);
        _exit(99);
    }
}

static inline pthread_t start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

static inline void *join_thread(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

/* Waits for a child, and returns its status as a shell would give it. */
static inline int status_of(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    CHECK(sigaction(signal, &action, NULL) == 0);
}

static inline void *map(size_t length, int flags, int fd) {
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, fd, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}
