/* Makes a syscall that blocks, ignores signals, forks, spawns and execs. */
#include "guest.h"
#include <spawn.h>

int generation;

static void in_child(void) {}

static void *answer(void *ends) {
    CHECK(write(((int *)ends)[1], "!", 1) == 1);
    return NULL;
}

int main(int count, char **arguments) {
    if (count > 1)
        return atoi(arguments[1]);
    int ends[2];
    char byte = 0;
    CHECK(pipe(ends) == 0);
    time(NULL);
    pthread_t thread = start_thread(answer, ends);
    CHECK(read(ends[0], &byte, 1) == 1);
    join_thread(thread);

    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    close(ends[0]);
    FAILS_WITH(EPIPE, write(ends[1], "?", 1));
    raise(SIGHUP);
    raise(SIGWINCH);
    pid_t child = fork();
    if (child == 0) {
        generation++;
        in_child();
        execl("./family", "family", "0", NULL);
    }
    CHECK(status_of(child) == 0);
    CHECK(posix_spawn(&child, "./family", NULL, NULL, (char *[]){"family", "5", NULL}, NULL) == 0);
    CHECK(status_of(child) == 5);
    execl("./family", "family", "0", NULL);
}
