/* Memory that changes other than by the program's own stores. */
#include "cases.h"
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/uio.h>

static volatile char mailbox[8];
static const char constant[PAGE] = "constant";

static void remote_writes(void) {
    pid_t child = IN_CHILD(while (!mailbox[4]); SAY("%s %s", (char *)mailbox, (char *)mailbox + 4));
    struct iovec from = {"onetwo", 6}, to[] = {{(char *)mailbox, 3}, {(char *)mailbox + 4, 3}};
    CHECK(process_vm_writev(child, &from, 1, to, 2, 0) == 6 && status_of(child) == 0);
    CHECK(process_vm_writev(getpid(), &from, 1, to + 1, 1, 0) == 3);
    SAY("%s", (char *)mailbox + 4);
}

static void memory_files(void) {
    char path[40];
    pid_t child = IN_CHILD(while (!mailbox[0]) usleep(100); _exit(mailbox[0]));
    sprintf(path, "/proc/%d/mem", child);
    CHECK(pwrite(open(path, O_RDWR), "\7", 1, (off_t)mailbox) == 1);
    CHECK(status_of(child) == 7);
    int own = open("/proc/self/mem", O_RDWR);
    lseek(own, (off_t)constant, SEEK_SET);
    for (int letter = 0; letter < 3; letter++)
        CHECK(write(own, &"VAR"[letter], 1) == 1);
    SAY("%s", *(const char *volatile *)&(const char *){constant});
}

static void show(const char *step, char *views[2]) {
    printf("%s:", step);
    fflush(stdout);
    for (int page = 0; page < 3; page++)
        SAY(" %d %d", touch(views[0] + page * PAGE), touch(views[1] + page * PAGE));
}

/* Each change is made by this process, and then by another. */
static void file_changes(void) {
    int source = open("source", O_RDWR | O_CREAT, 0600), fds[2];
    CHECK(write(source, "abcdef", 6) == 6 && pipe(fds) == 0 && write(fds[1], "pq", 2) == 2);
    for (int apart = 0; apart < 2; apart++) {
        int fd = open("file", O_RDWR | O_CREAT, 0600);
        char *views[] = {map(3 * PAGE, MAP_PRIVATE, fd), map(3 * PAGE, apart ? MAP_PRIVATE : MAP_SHARED, fd)};
        char own[40];
        sprintf(own, "/proc/self/fd/%d", fd);
#define STEP(...) (apart ? status_of(IN_CHILD(__VA_ARGS__)) : (long)(__VA_ARGS__), show(#__VA_ARGS__, views))
        STEP(ftruncate(fd, 2 * PAGE));
        STEP(sendfile(fd, source, &(off_t){1}, 2));
        STEP(copy_file_range(source, &(off64_t){3}, fd, &(off64_t){PAGE}, 2, 0));
        STEP(splice(fds[0], NULL, fd, &(off64_t){2 * PAGE}, 1, 0));
        STEP(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE));
        STEP(fallocate(fd, FALLOC_FL_COLLAPSE_RANGE, 0, PAGE));
        STEP(truncate("file", 10));
        STEP(fallocate(fd, 0, 0, 3 * PAGE));
        STEP(open("file", O_WRONLY | O_TRUNC));
        STEP(pwrite(fd, "z", 1, PAGE));
        STEP(open(own, O_WRONLY | O_TRUNC));
        unlink("file");
    }
}

static void moved_sharing(void) {
    char *first = map(2 * PAGE, SHARED, -1), *twin = mremap(first, 0, 2 * PAGE, MREMAP_MAYMOVE);
    char *moved = mremap(first, 2 * PAGE, 3 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, map(3 * PAGE, ANONYMOUS, -1));
    status_of(IN_CHILD(moved[PAGE] = 5));
    SAY("%d, past the end %d", twin[PAGE], touch(moved + 2 * PAGE));
    CHECK(madvise(twin + PAGE, PAGE, MADV_REMOVE) == 0);
    SAY("removed: %d", moved[PAGE]);
}

static void system_v(void) {
    int segment = shmget(IPC_PRIVATE, 2 * PAGE, 0600), set = semget(IPC_PRIVATE, 2, 0600);
    int queue = msgget(IPC_PRIVATE, 0600);
    struct { long type; char text[8]; } message = {3, "queued"};
    status_of(IN_CHILD(strcpy((char *)shmat(segment, NULL, 0) + PAGE, "kept")));
    pid_t child = IN_CHILD(char *memory = shmat(segment, NULL, 0);
                           semop(set, &(struct sembuf){0, -1, 0}, 1);
                           memory[1] = memory[0] + 1;
                           msgsnd(queue, &message, 8, 0));
    char *memory = shmat(segment, NULL, 0);
    memory[0] = 'a', message.text[0] = 0;
    semop(set, (struct sembuf[]){{0, 1, 0}, {1, 4, 0}}, 2);
    CHECK(msgrcv(queue, &message, 8, 0, 0) == 8 && status_of(child) == 0);
    unsigned short values[2];
    CHECK(semctl(set, 0, GETALL, values) == 0);
    SAY("%s %s %s %d %d", memory, memory + PAGE, message.text, values[0], values[1]);
    CHECK(shmdt(memory) == 0 && touch(memory) == 128 + SIGSEGV);
    shmctl(segment, IPC_RMID, NULL), semctl(set, 0, IPC_RMID), msgctl(queue, IPC_RMID, NULL);
}

static void passed_memfd(void) {
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    struct { struct cmsghdr header; int fd; } rights = {{CMSG_LEN(4), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){(char[1]){0}, 1}, .msg_iovlen = 1,
                             .msg_control = &rights, .msg_controllen = sizeof rights};
    pid_t child = fork();
    if (child) {
        rights.fd = memfd_create("passed", 0);
        CHECK(ftruncate(rights.fd, PAGE) == 0 && sendmsg(pair[0], &message, 0) == 1);
    } else
        CHECK(recvmsg(pair[1], &message, 0) == 1);
    volatile int *turn = map(PAGE, MAP_SHARED, rights.fd);
    for (int mine = !child; mine < 20; mine += 2, ++*turn)
        while (*turn != mine)
            sched_yield();
    if (child)
        CHECK(status_of(child) == 0), SAY("%d turns", *turn);
}

static void *lock(void *mutex) { return (void *)(long)pthread_mutex_lock(mutex); }

static void recover(pthread_mutex_t *mutex) {
    CHECK(pthread_mutex_lock(mutex) == EOWNERDEAD);
    CHECK(pthread_mutex_consistent(mutex) == 0 && pthread_mutex_unlock(mutex) == 0);
}

static void robust_lists(void) {
    pthread_mutex_t *mutex = map(PAGE, SHARED, -1);
    volatile int *locked = (int *)(mutex + 1);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(mutex, &attributes);
    join_thread(start_thread(lock, mutex));
    recover(mutex);
    for (int end = 0; end < 4; end++) {
        pid_t child = IN_CHILD(lock(mutex); *locked = 1; usleep(20000);
                               while (end == 1) pause();
                               while (end == 2) locked[1]++;
                               if (end == 3) execlp("true", "true", NULL));
        while (!*locked)
            usleep(100);
        if (end == 1 || end == 2)
            usleep(end * 15000), kill(child, SIGKILL);
        recover(mutex);
        *locked = 0;
        SAY("recovered from status %d", status_of(child));
    }
}

int main(int argc, char **argv) {
    CASE(remote_writes);
    CASE(memory_files);
    CASE(file_changes);
    CASE(moved_sharing);
    CASE(system_v);
    CASE(passed_memfd);
    CASE(robust_lists);
}
