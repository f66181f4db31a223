/* Ids belong to a namespace, and the first process of a PID namespace is like no other. */
#include "cases.h"
#include <sched.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/shm.h>
#include <sys/uio.h>

#define AS_INIT(...) (CHECK(unshare(CLONE_NEWUSER | CLONE_NEWPID) == 0), IN_CHILD(__VA_ARGS__))

static void *idle(void *unused) { return pause(), unused; }
// cppcheck-suppress nullPointer
static void *store_to_null(void *null) { return *(void *volatile *)null = null; }

static void init_faults(void) { SAY("%d", status_of(AS_INIT(store_to_null(NULL)))); }

static void init_faults_in_a_thread(void) {
    SAY("%d", status_of(AS_INIT(start_thread(idle, NULL), join_thread(start_thread(store_to_null, NULL)))));
}

static void init_meets_a_bad_instruction(void) { SAY("%d", status_of(AS_INIT(__asm__("ud2")))); }
static void init_meets_a_breakpoint(void) { SAY("%d", status_of(AS_INIT(__asm__("int3")))); }
static void init_aborts(void) { SAY("%d", status_of(AS_INIT(abort()))); }

static void init_is_spared(void) {
    pid_t init = AS_INIT(
        IN_CHILD(usleep(20000), kill(1, SIGTERM), kill(1, SIGTSTP));
        raise(SIGSTOP), raise(SIGUSR1);
        CHECK(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 200) == 0));
    usleep(50000);
    kill(init, SIGHUP);
    SAY("%d", status_of(init));
}

static volatile char cell = 'a';

static void write_cell(const char *value) {
    CHECK(pwrite(open("/proc/self/mem", O_RDWR), value, 1, (off_t)&cell) == 1);
    SAY("%c", cell);
}

static void memory_files(void) {
    SAY("%d", status_of(AS_INIT(
        write_cell("b");
        /* A container may forbid the mount, and the outer one then serves again. */
        unshare(CLONE_NEWNS), mount("proc", "/proc", "proc", 0, NULL);
        CHECK(unshare(CLONE_NEWPID) == 0);
        _exit(status_of(IN_CHILD(write_cell("c")))))));
}

static void inner_process(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    SAY("%d", status_of(AS_INIT(
        CHECK(unshare(CLONE_NEWPID) == 0);
        pid_t inner = IN_CHILD(read(ends[0], &(char){0}, 1), SAY("%c", cell));
        struct iovec from = {"d", 1}, to = {(char *)&cell, 1};
        CHECK(process_vm_writev(inner, &from, 1, &to, 1, 0) == 1 && write(ends[1], "", 1) == 1);
        _exit(status_of(inner)))));
}

static void own_affinity(void) {
    cpu_set_t outside, inside;
    CHECK(sched_getaffinity(0, sizeof outside, &outside) == 0);
    SAY("%d", status_of(AS_INIT(
        start_thread(idle, NULL);
        CHECK(sched_getaffinity(2, sizeof inside, &inside) == 0 && CPU_EQUAL(&inside, &outside)))));
}

static void segments(void) {
    char *first = NULL;
    for (int round = 0; round < 2; round++) {
        CHECK(unshare(CLONE_NEWIPC | (round ? 0 : CLONE_NEWUSER)) == 0);
        char *segment = shmat(shmget(IPC_PRIVATE, PAGE, 0600), NULL, 0);
        first = first ? first : segment;
        *segment += 5;
        SAY("%d %d", *first, *segment);
    }
}

int main(int argc, char **argv) {
    CASE(init_faults);
    CASE(init_faults_in_a_thread);
    CASE(init_meets_a_bad_instruction);
    CASE(init_meets_a_breakpoint);
    CASE(init_aborts);
    CASE(init_is_spared);
    CASE(memory_files);
    CASE(inner_process);
    CASE(own_affinity);
    CASE(segments);
}
