/* SIGKILL at any moment. Whatever was born by then runs, and whatever was stored stays. */
#include "cases.h"
#include <sched.h>
#include <sys/prctl.h>

static void reap_all(void) { while (wait(NULL) > 0) {} }

/* A descendant that is left stopped makes this wait for ever. */
static void kill_while(void (*step)(void)) {
    CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    for (int round = 0; round < 30; round++) {
        pid_t victim = IN_CHILD(for (;;) step());
        usleep(round * 150);
        kill(victim, SIGKILL);
        reap_all();
    }
}

static void *nothing(void *unused) { return NULL; }
static void one_fork(void) { waitpid(IN_CHILD(), NULL, 0); }
static void one_thread(void) { join_thread(start_thread(nothing, NULL)); }

static void one_vfork(void) {
    if (vfork() == 0)
        _exit(0);
    wait(NULL);
}

static void in_fork(void) { kill_while(one_fork); }
static void in_vfork(void) { kill_while(one_vfork); }
static void in_thread_creation(void) { kill_while(one_thread); }

static void in_a_pid_namespace(void) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWPID) == 0)
        CHECK(status_of(IN_CHILD(in_fork())) == 0);
}

static void in_the_parents_memory(void) {
    static volatile long laps;
    int ends[2];
    pid_t victim;
    CHECK(pipe(ends) == 0);
    IN_CHILD(CHECK(read(ends[0], &victim, sizeof victim) > 0); usleep(5000); kill(victim, SIGKILL));
    if (vfork() == 0) {
        victim = getpid();
        CHECK(write(ends[1], &victim, sizeof victim) > 0);
        for (;;)
            laps++;
    }
    reap_all();
    SAY("%ld laps", laps);
}

int main(int argc, char **argv) {
    CASE(in_fork);
    CASE(in_vfork);
    CASE(in_thread_creation);
    CASE(in_a_pid_namespace);
    CASE(in_the_parents_memory);
}
