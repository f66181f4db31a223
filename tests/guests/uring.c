/* Uses io_uring in each way that is recorded. The arguments name the parts to run. */
#include "guest.h"

#include <arpa/inet.h>
#include <liburing.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/time.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
/* Queues an entry: `prep` is the rest of a name of liburing's, and its arguments follow. */
#define QUEUE(ring, data, sqe_flags, prep, ...)                                                    \
    ({                                                                                             \
        struct io_uring_sqe *queued = io_uring_get_sqe(ring);                                      \
        io_uring_prep_##prep(queued, ##__VA_ARGS__);                                               \
        queued->user_data = data;                                                                  \
        queued->flags |= sqe_flags;                                                                \
        queued;                                                                                    \
    })
/* Runs one request on the main ring, and gives its result. */
#define RUN(sqe_flags, prep, ...) (QUEUE(&ring, 7, sqe_flags, prep, ##__VA_ARGS__), result_of(&ring, 7))

static struct io_uring ring;
static unsigned last_flags;
static char buffer[16 * PAGE] __attribute__((aligned(PAGE)));

struct reaped {
    uint64_t user_data;
    int res;
};

static struct reaped reap(struct io_uring *from) {
    struct io_uring_cqe *cqe;
    CHECK(io_uring_submit(from) >= 0 && io_uring_wait_cqe(from, &cqe) == 0);
    struct reaped copy = {cqe->user_data, cqe->res};
    last_flags = cqe->flags;
    io_uring_cqe_seen(from, cqe);
    return copy;
}

static int result_of(struct io_uring *from, uint64_t data) {
    struct reaped cqe = reap(from);
    CHECK(cqe.user_data == data);
    return cqe.res;
}

/* Reaps completions whose `user_data` are below 8, and prints their results in that order. */
static void show(const char *what, int count) {
    int results[8] = {0}, seen[8] = {0};
    while (count--) {
        struct reaped cqe = reap(&ring);
        CHECK(cqe.user_data < 8);
        results[cqe.user_data] += cqe.res, seen[cqe.user_data] = 1;
    }
    printf("%s:", what);
    for (int i = 0; i < 8; i++)
        if (seen[i]) printf(" %d=%d", i, results[i]);
    SAY(";");
}

static int file_with(const char *name, const char *text) {
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(write(fd, text, strlen(text)) == (ssize_t)strlen(text));
    return fd;
}

static void transfers(void) {
    int fd = RUN(0, openat, AT_FDCWD, "data", O_RDWR | O_CREAT | O_TRUNC, 0600);
    char first[6] = "", second[20] = "";
    struct iovec out[] = {{"mark: through ", 14}, {"a ring\n", 7}}, in[] = {{first, 5}, {second, 19}};
    CHECK(RUN(0, writev, fd, out, 2, 0) == 21 && RUN(0, fsync, fd, 0) == 0);
    CHECK(RUN(0, readv, fd, in, 2, 0) == 21);
    printf("%s|%s", first, second);
    struct statx status;
    CHECK(RUN(0, statx, AT_FDCWD, "data", 0, STATX_SIZE, &status) == 0 && status.stx_size == 21);

    /* Often enough for every index to wrap, with one `user_data` for all. */
    for (int round = 0; round < 300; round++) {
        memset(buffer, round, PAGE);
        CHECK(RUN(0, write, fd, buffer, PAGE, PAGE) == PAGE);
        for (int i = 1; i < 5; i++) QUEUE(&ring, 0, 0, read, fd, buffer + i * PAGE, PAGE, PAGE);
        for (int i = 1; i < 5; i++) CHECK(result_of(&ring, 0) == PAGE);
        CHECK(memcmp(buffer, buffer + PAGE, 4 * PAGE) == 0);
    }
    char *large = map(12 << 20, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    CHECK(RUN(0, write, fd, "end", 3, 3 << 20) == 3);
    CHECK(RUN(0, read, fd, large, 12 << 20, 0) == (3 << 20) + 3 && !strcmp(large + (3 << 20), "end"));
    CHECK(mprotect(large + PAGE, PAGE, PROT_READ) == 0);
    SAY("bad buffers: %d %d %d", RUN(0, read, fd, large + PAGE, 9, 0), RUN(0, read, fd, NULL, 9, 0),
        RUN(0, read, fd, large, 2 * PAGE, 0));

    int direct = open("data", O_RDONLY | O_DIRECT);
    memset(buffer, 0, PAGE);
    CHECK(direct < 0 || (RUN(0, read, direct, buffer, PAGE, 0) == PAGE && !memcmp(buffer, "mark", 4)));
    close(direct);
    CHECK(RUN(0, close, fd) == 0 && RUN(0, read, fd, buffer, 1, 0) == -EBADF);
}

static void registered(void) {
    int files[] = {file_with("fixed", "fixed contents"), -1, -1};
    struct iovec whole = {buffer, 2 * PAGE};
    CHECK(io_uring_register_files(&ring, files, 3) == 0 && close(files[0]) == 0);
    CHECK(io_uring_register_buffers(&ring, &whole, 1) == 0);
    for (int round = 0; round < 3; round++) {
        memset(buffer, 0, 2 * PAGE);
        CHECK(RUN(IOSQE_FIXED_FILE, read_fixed, 0, buffer + 100, 14, 0, 0) == 14);
        CHECK(RUN(IOSQE_FIXED_FILE, write_fixed, 0, buffer + 100, 5, 6, 0) == 5);
        SAY("%s, %d", buffer + 100, RUN(IOSQE_FIXED_FILE, read_fixed, 0, buffer + 2 * PAGE - 1, 2, 0, 0));
    }
    QUEUE(&ring, 1, IOSQE_IO_LINK, openat_direct, AT_FDCWD, "direct", O_RDWR | O_CREAT, 0600, 1);
    QUEUE(&ring, 2, IOSQE_IO_LINK | IOSQE_FIXED_FILE, write, 1, "mark: direct\n", 13, 0);
    QUEUE(&ring, 3, 0, close_direct, 1);
    show("direct", 3);
    CHECK(io_uring_register_ring_fd(&ring) == 1 && RUN(IOSQE_FIXED_FILE, read, 0, buffer, 5, 0) == 5);
    CHECK(io_uring_unregister_ring_fd(&ring) == 1);
    CHECK(io_uring_unregister_files(&ring) == 0 && io_uring_unregister_buffers(&ring) == 0);
}

static void links(void) {
    int from = file_with("from", "0123456789"), to = file_with("to", ""), ends[2];
    CHECK(pipe(ends) == 0);
    /* Each write sends what a read has yet to deliver. */
    strcpy(buffer, "<<........>>");
    QUEUE(&ring, 1, IOSQE_IO_LINK, read, from, buffer + 2, 8, 0);
    QUEUE(&ring, 2, 0, write, to, buffer, 12, 0);
    show("relay", 2);
    QUEUE(&ring, 1, IOSQE_IO_LINK, read, from, buffer, 20, 0);
    QUEUE(&ring, 2, 0, write, to, buffer, 20, 0);
    show("short read", 2);
    CHECK(pread(to, buffer + 100, 13, 0) == 12);
    SAY("%.12s", buffer + 100);

    struct __kernel_timespec soon = {.tv_nsec = 2000000};
    QUEUE(&ring, 1, IOSQE_IO_LINK, read, ends[0], buffer, 1, 0);
    QUEUE(&ring, 2, 0, link_timeout, &soon, 0);
    show("timeout", 2);
    QUEUE(&ring, 1, 0, read, ends[0], buffer, 1, 0);
    QUEUE(&ring, 2, 0, cancel64, 1, 0);
    show("cancel", 2);
    for (int i = 0; i < 3; i++) QUEUE(&ring, 1, 0, read, ends[0], buffer + i, 1, 0);
    QUEUE(&ring, 1, 0, poll_add, ends[0], POLLIN);
    CHECK(io_uring_submit(&ring) == 4);
    QUEUE(&ring, 2, 0, cancel64, 1, IORING_ASYNC_CANCEL_ALL);
    show("cancel all", 5);
    QUEUE(&ring, 1, 0, read, ends[0], buffer, 1, 0);
    struct io_uring_sync_cancel_reg wanted = {.addr = 1, .timeout = {-1, -1}};
    CHECK(io_uring_submit(&ring) == 1 && io_uring_register_sync_cancel(&ring, &wanted) == 0);
    show("cancel at once", 1);

    QUEUE(&ring, 1, IOSQE_IO_LINK | IOSQE_CQE_SKIP_SUCCESS, read, from, buffer, 4, 6);
    QUEUE(&ring, 2, IOSQE_IO_LINK | IOSQE_CQE_SKIP_SUCCESS, write, ends[1], buffer, 4, 0);
    QUEUE(&ring, 3, 0, nop);
    show("silent", 1);
    CHECK(read(ends[0], buffer + 4, 4) == 4);
    SAY("%.8s", buffer);

    /* The kernel stops at a bad entry, and takes the rest with the next call. */
    QUEUE(&ring, 1, 0, nop)->flags = 0x80;
    QUEUE(&ring, 2, 0, read, from, buffer, 3, 0);
    SAY("submitted %d", io_uring_submit(&ring));
    show("rest", 2);
}

static void sockets(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}, peer = {0};
    socklen_t length = sizeof address, peer_length = sizeof peer;
    int listener = RUN(0, socket, AF_INET, SOCK_STREAM, 0, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (void *)&address, length) == 0 && listen(listener, 4) == 0);
    CHECK(getsockname(listener, (void *)&address, &length) == 0);
    CHECK(RUN(0, connect, client, (void *)&address, length) == 0);
    int server = RUN(0, accept, listener, (void *)&peer, &peer_length, 0);
    CHECK(peer_length == sizeof peer && peer.sin_addr.s_addr == address.sin_addr.s_addr);
    CHECK(RUN(0, send, client, "mark: sent\n", 11, 0) == 11 && RUN(0, recv, server, buffer, 99, 0) == 11);
    QUEUE(&ring, 1, 0, multishot_accept, listener, NULL, NULL, 0);
    for (int i = 0; i < 2; i++) {
        CHECK(connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, length) == 0);
        CHECK(result_of(&ring, 1) > 0 && last_flags & IORING_CQE_F_MORE);
    }
    QUEUE(&ring, 2, 0, cancel_fd, listener, 0);
    show("accepting", 2);

    CHECK(RUN(0, provide_buffers, buffer, 16, 2, 3, 5) == 0);
    for (int i = 0; i < 3; i++) {
        CHECK(write(client, "abc" + i, 1) == 1);
        QUEUE(&ring, 1, IOSQE_BUFFER_SELECT, recv, server, NULL, 16, 0)->buf_group = 3;
        int result = result_of(&ring, 1), id = last_flags >> 16;
        SAY("provided: %d, %d, %c", result, id, result > 0 ? buffer[16 * (id - 5)] : '-');
    }

    struct io_uring_buf_ring *buffers = map(PAGE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    struct io_uring_buf_reg wanted = {.ring_addr = (uintptr_t)buffers, .ring_entries = 2, .bgid = 4};
    CHECK(io_uring_register_buf_ring(&ring, &wanted, 0) == 0);
    for (int id = 0; id < 2; id++) io_uring_buf_ring_add(buffers, buffer + 256 * id, 256, id, 1, id);
    io_uring_buf_ring_advance(buffers, 2);
    QUEUE(&ring, 1, IOSQE_BUFFER_SELECT, recv_multishot, server, NULL, 0, 0)->buf_group = 4;
    for (int i = 0; i < 6; i++) {
        CHECK(result_of(&ring, 1) == 1 && last_flags & IORING_CQE_F_MORE);
        int id = last_flags >> 16;
        putchar(buffer[256 * id]);
        io_uring_buf_ring_add(buffers, buffer + 256 * id, 256, id, 1, 0);
        io_uring_buf_ring_advance(buffers, 1);
        CHECK(i == 5 ? close(client) == 0 : write(client, "defgh" + i, 1) == 1);
    }
    show(" until the end", 1);

    int pair[2], *passed = (int *)(buffer + PAGE + CMSG_LEN(0));
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    struct iovec text = {"datagram", 8}, room = {buffer + 2 * PAGE, 4};
    *(struct cmsghdr *)(buffer + PAGE) = (struct cmsghdr){CMSG_LEN(4), SOL_SOCKET, SCM_RIGHTS};
    *passed = server;
    struct msghdr message = {.msg_iov = &text, .msg_iovlen = 1, .msg_control = buffer + PAGE, .msg_controllen = CMSG_SPACE(4)};
    CHECK(RUN(0, sendmsg, pair[0], &message, 0) == 8);
    message.msg_iov = &room, message.msg_controllen = 100;
    CHECK(RUN(0, recvmsg, pair[1], &message, 0) == 4 && *passed != server && close(*passed) == 0);
    SAY("%.4s, %zu, %#x", buffer + 2 * PAGE, message.msg_controllen, message.msg_flags);
    message = (struct msghdr){.msg_namelen = 8};
    QUEUE(&ring, 1, IOSQE_BUFFER_SELECT, recvmsg_multishot, pair[1], &message, 0)->buf_group = 4;
    CHECK(write(pair[0], "more", 4) == 4 && result_of(&ring, 1) == 28);
    SAY("%.4s", buffer + 256 * (last_flags >> 16) + 24);
    QUEUE(&ring, 2, 0, cancel64, 1, 0);
    show("receiving", 2);
    CHECK(io_uring_unregister_buf_ring(&ring, 4) == 0);
}

static void *write_later(void *fd) {
    usleep(3000);
    CHECK(write(*(int *)fd, "later", 5) == 5);
    return NULL;
}

/* Each way to learn of a completion, with no further call on the ring. */
static void waits(void) {
    int ends[2], counter = eventfd(0, 0), set = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    CHECK(pipe(ends) == 0 && epoll_ctl(set, EPOLL_CTL_ADD, ring.ring_fd, &event) == 0);
    for (int way = 0; way < 9; way++) {
        uint64_t count;
        memset(buffer, 0, 8);
        QUEUE(&ring, 1, 0, read, ends[0], buffer, 8, 0);
        CHECK(io_uring_submit(&ring) == 1 && epoll_wait(set, &event, 1, 0) == 0);
        CHECK(way % 3 || io_uring_register_eventfd(&ring, counter) == 0);
        pthread_t writer = start_thread(write_later, &ends[1]);
        if (way % 3 == 0) CHECK(read(counter, &count, 8) == 8);
        if (way % 3 == 1)
            while (epoll_wait(set, &event, 1, -1) != 1) CHECK(errno == EINTR);
        if (way % 3 == 2)
            while (!io_uring_cq_ready(&ring)) {}
        CHECK(io_uring_cq_ready(&ring) == 1 && !strcmp(buffer, "later") && result_of(&ring, 1) == 5);
        CHECK(way % 3 || io_uring_unregister_eventfd(&ring) == 0);
        join_thread(writer);
    }
    struct __kernel_timespec soon = {.tv_nsec = 2000000};
    QUEUE(&ring, 1, 0, timeout, &soon, 0, 0);
    CHECK(io_uring_submit(&ring) == 1);
    while (!io_uring_cq_ready(&ring)) {}
    show("alone", 1);
}

static void on_signal(int, siginfo_t *, void *) {}

/* Natively an ignored signal wakes nobody. */
static void signals(void) {
    struct __kernel_timespec first = {.tv_nsec = 1000000}, second = {.tv_nsec = 30000000};
    struct io_uring_cqe *cqe;
    signal(SIGALRM, SIG_IGN);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 4000}, {0, 4000}}, NULL) == 0);
    for (int round = 0; round < 2; round++) {
        int timer[2];
        CHECK(pipe(timer) == 0);
        pid_t child = fork();
        if (child == 0) _exit(usleep(20000) || write(timer[1], "x", 1) != 1);
        QUEUE(&ring, 1, 0, nop);
        QUEUE(&ring, 2, 0, read, timer[0], buffer, 1, 0);
        CHECK(io_uring_submit_and_wait(&ring, 2) == 2 && io_uring_cq_ready(&ring) == 2);
        show("both", 2);
        CHECK(status_of(child) == 0);
    }
    CHECK(io_uring_wait_cqe_timeout(&ring, &cqe, &first) == -ETIME);
    CHECK(io_uring_wait_cqe_timeout(&ring, &cqe, &second) == -ETIME);
    handle(SIGALRM, on_signal, 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 4000}, {0, 4000}}, NULL) == 0);
    SAY("handled: %d", io_uring_wait_cqe(&ring, &cqe));

    /* Handlers now come at any moment of a transfer. */
    int fd = file_with("ticking", "0123456789");
    for (int round = 0; round < 1000; round++) {
        struct itimerval once = {.it_value = {0, 20 + round / 4}};
        CHECK(round % 20 || setitimer(ITIMER_REAL, &once, NULL) == 0);
        CHECK(RUN(0, read, fd, buffer, 1, round % 10) == 1 && buffer[0] == '0' + round % 10);
    }
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){}, NULL) == 0);
}

static void *submit_some(void *fd) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int next;
    for (int i = 0; i < 100; i++) {
        pthread_mutex_lock(&lock);
        QUEUE(&ring, next, 0, read, *(int *)fd, buffer + next, 1, next % 10);
        next = (next + 1) % 300;
        int result;
        while ((result = io_uring_submit(&ring)) == -EBUSY) sched_yield();
        CHECK(result == 1);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

/* Three threads submit, and this one reaps. The completion ring overflows on the way. */
static void threads(void) {
    int fd = file_with("shared", "0123456789"), sum = 0;
    pthread_t all[3];
    memset(buffer, 0, 300);
    for (int i = 0; i < 3; i++) all[i] = start_thread(submit_some, &fd);
    for (int i = 0; i < 300; i++) {
        struct io_uring_cqe *cqe;
        CHECK(io_uring_wait_cqe(&ring, &cqe) == 0 && cqe->res == 1);
        CHECK(buffer[cqe->user_data] == (char)('0' + cqe->user_data % 10));
        sum += cqe->user_data;
        io_uring_cqe_seen(&ring, cqe);
    }
    for (int i = 0; i < 3; i++) join_thread(all[i]);
    SAY("threads: %d", sum);
}

static void setups(void) {
    static const unsigned all[] = {
        IORING_SETUP_SQPOLL, IORING_SETUP_SQE128 | IORING_SETUP_CQE32,
        IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG,
        IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_TASKRUN_FLAG};
    for (size_t i = 0; i < COUNT(all); i++) {
        struct io_uring other;
        struct io_uring_cqe *cqe;
        int ends[2];
        struct io_uring_params params = {.flags = all[i], .sq_thread_idle = 1};
        CHECK(io_uring_queue_init_params(2, &other, &params) == 0 && pipe(ends) == 0);
        for (int round = 0; round < 5; round++) {
            QUEUE(&other, 1, 0, read, ends[0], buffer, 1, 0);
            /* liburing does not count an entry that the polling thread has taken already. */
            CHECK(io_uring_submit(&other) >= 0 && write(ends[1], "01234" + round, 1) == 1);
            while (io_uring_peek_cqe(&other, &cqe) != 0) {}
            CHECK(result_of(&other, 1) == 1 && buffer[0] == '0' + round);
        }
        /* The ring must close, and the pipe with it. */
        CHECK(io_uring_register_files(&other, ends + 1, 1) == 0 && close(ends[1]) == 0);
        io_uring_queue_exit(&other);
        ssize_t length;
        while ((length = read(ends[0], buffer, 1)) < 0) CHECK(errno == EINTR);
        SAY("flags %#x: %zd", all[i], length);
    }
}

static void processes(void) {
    int ends[2], fd = file_with("inherited", "from a child");
    CHECK(pipe(ends) == 0);
    memset(buffer, 0, 200);
    QUEUE(&ring, 1, 0, read, ends[0], buffer, 8, 0);
    CHECK(io_uring_submit(&ring) == 1);
    pid_t child = fork();
    if (child == 0) {
        CHECK(RUN(0, read, fd, buffer + 100, 20, 0) == 12);
        SAY("%s", buffer + 100);
        _exit(write(ends[1], "parent's", 8) != 8);
    }
    CHECK(status_of(child) == 0 && result_of(&ring, 1) == 8);
    SAY("%s, %d", buffer, buffer[100]);
    ring.sq.sqe_head = ring.sq.sqe_tail = *ring.sq.ktail;
}

static void files(void) {
    int fd = file_with("mapped", "................"), both[] = {fd, 1};
    char *shared = map(PAGE, MAP_SHARED, fd), *private = map(PAGE, MAP_PRIVATE, fd);
    CHECK(io_uring_register_files(&ring, both, 2) == 0);
    CHECK(RUN(0, write, fd, "one", 3, 0) == 3 && RUN(IOSQE_FIXED_FILE | IOSQE_ASYNC, write, 0, "two", 3, 4) == 3);
    CHECK(RUN(0, write, fd, "end", 3, -1) == 3);
    SAY("%s %s", shared, private);
    CHECK(RUN(0, fallocate, fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 3, 2) == 0);
    SAY("%s", shared);

    /* This one is mapped while it is being written. */
    fd = file_with("later", "old");
    QUEUE(&ring, 1, IOSQE_ASYNC, write, fd, "new", 3, 0);
    CHECK(io_uring_submit(&ring) == 1);
    shared = map(PAGE, MAP_SHARED, fd);
    CHECK(result_of(&ring, 1) == 3);
    SAY("%s", shared);

    for (int round = 0; round < 2; round++) {
        CHECK(RUN(0, write, 1, "mark: by descriptor\n", 20, -1) == 20);
        SAY("between");
        CHECK(RUN(IOSQE_FIXED_FILE, write, 1, "by index\n", 9, -1) == 9);
    }
    CHECK(io_uring_unregister_files(&ring) == 0);
}

static void refusals(void) {
    struct io_uring_probe *probe = io_uring_get_probe_ring(&ring);
    SAY("probe: %d %d", io_uring_opcode_supported(probe, IORING_OP_READ), io_uring_opcode_supported(probe, IORING_OP_MADVISE));
    buffer[0] = 1;
    for (int round = 0; round < 2; round++) SAY("%d", RUN(0, madvise, buffer, PAGE, MADV_DONTNEED));
    CHECK(buffer[0] == 1);
}

static int *volatile pointer;

static void crash(void) {
    int fd = RUN(0, openat, AT_FDCWD, "pointer.bin", O_RDWR | O_CREAT, 0600);
    CHECK(pwrite(fd, &(uint64_t){0x1234}, 8, 0) == 8);
    CHECK(RUN(0, read, fd, buffer, 8, 0) == 8 && RUN(0, read, fd, (void *)&pointer, 8, 0) == 8);
    *pointer = 1;
}

/* Ends the trace with a request in flight. */
static void outliving(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    QUEUE(&ring, 1, 0, read, ends[0], buffer + 10 * PAGE, 8, 0);
    CHECK(io_uring_submit(&ring) == 1);
    syscall(SYS_modify_ldt, 1, NULL, 0);
    CHECK(write(ends[1], "outlived", 8) == 8 && result_of(&ring, 1) == 8);
    SAY("%s", buffer + 10 * PAGE);
}

/* Keeps many reads in flight, for long enough to meet snapshots. */
static void busy(void) {
    int ends[16][2];
    for (int i = 0; i < 16; i++) {
        CHECK(pipe(ends[i]) == 0);
        QUEUE(&ring, i, 0, read, ends[i][0], buffer + i * PAGE, 4, 0);
        CHECK(io_uring_submit(&ring) == 1);
    }
    for (int round = 0; round < 320; round++) {
        int i = round * 7 % 16;
        CHECK(write(ends[i][1], &round, 4) == 4);
        usleep(300);
        CHECK(result_of(&ring, i) == 4 && *(int *)(buffer + i * PAGE) == round);
        QUEUE(&ring, i, 0, read, ends[i][0], buffer + i * PAGE, 4, 0);
        CHECK(io_uring_submit(&ring) == 1);
    }
    SAY("busy");
}

int main(int argc, char **argv) {
#define PART(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } parts[] = {PART(transfers), PART(registered), PART(links), PART(sockets), PART(waits),
                 PART(signals), PART(threads), PART(setups), PART(processes), PART(files),
                 PART(refusals), PART(crash), PART(outliving), PART(busy)};
    int error = io_uring_queue_init(8, &ring, 0);
    if (error) return SAY("no io_uring: %s", strerrorname_np(-error)), 0;
    for (int i = 1; i < argc; i++) {
        size_t part = 0;
        while (strcmp(parts[part].name, argv[i])) CHECK(++part < COUNT(parts));
        parts[part].run();
    }
    io_uring_queue_exit(&ring);
    SAY("done");
}
