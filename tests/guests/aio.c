/* Uses native AIO. With an argument, it ends the trace while a request is in flight. */
#include "guest.h"

#include <linux/aio_abi.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/time.h>
#include <sys/uio.h>

struct ring {
    unsigned id, size;
    volatile unsigned head, tail;
    unsigned magic, features[2], header_length;
    struct io_event events[];
};

static aio_context_t context;
static char buffer[8 * PAGE] __attribute__((aligned(PAGE)));

static struct iocb request(int opcode, int fd, const void *data, size_t length, off_t offset) {
    return (struct iocb){.aio_data = offset, .aio_key = 9, .aio_lio_opcode = opcode, .aio_fildes = fd,
                         .aio_buf = (uintptr_t)data, .aio_nbytes = length, .aio_offset = offset};
}

static void submit(struct iocb *one) {
    CHECK(syscall(SYS_io_submit, context, 1, &one) == 1 && one->aio_key == 0);
}

static long get_events(long least, long most, struct io_event *events, struct timespec *timeout) {
    return syscall(SYS_io_getevents, context, least, most, events, timeout);
}

static long run(struct iocb one) {
    struct io_event event;
    submit(&one);
    CHECK(get_events(1, 1, &event, NULL) == 1 && event.obj == (uintptr_t)&one && event.data == one.aio_data);
    return event.res;
}

static struct io_event reap_from_ring(void) {
    struct ring *ring = (void *)context;
    while (ring->head == ring->tail) {}
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    struct io_event event = ring->events[ring->head];
    ring->head = (ring->head + 1) % ring->size;
    return event;
}

static void *reap_all(void *) {
    struct io_event events[4];
    for (long count = 0, more; count < 200; count += more) {
        CHECK((more = get_events(1, 4, events, NULL)) > 0);
        for (int i = 0; i < more; i++) CHECK(events[i].res == 1 && buffer[PAGE + events[i].data] == 'x');
    }
    return NULL;
}

int main(int argc, char **) {
    if (syscall(SYS_io_setup, 256, &context) != 0) return SAY("no aio: %s", strerrorname_np(errno)), 0;
    int fd = open("data", O_RDWR | O_CREAT | O_TRUNC, 0600), counter = eventfd(0, 0), ends[2];
    struct ring *ring = (void *)context;
    CHECK(ring->magic == 0xa10a10a1 && pipe(ends) == 0);
    memset(buffer, 'x', PAGE - 1);
    buffer[PAGE - 1] = '\n';
    CHECK(run(request(IOCB_CMD_PWRITE, fd, buffer, PAGE, 0)) == PAGE && run(request(IOCB_CMD_FSYNC, fd, 0, 0, 0)) == 0);
    int direct = open("data", O_RDONLY | O_DIRECT);
    struct iocb first = request(IOCB_CMD_PREAD, direct < 0 ? fd : direct, buffer + 2 * PAGE, PAGE, 0);
    first.aio_flags = IOCB_FLAG_RESFD, first.aio_resfd = counter;
    submit(&first);
    if (argc > 1) syscall(SYS_modify_ldt, 1, NULL, 0);
    uint64_t count;
    CHECK(read(counter, &count, 8) == 8 && ring->tail != ring->head);
    CHECK(reap_from_ring().res == PAGE && memcmp(buffer, buffer + 2 * PAGE, PAGE) == 0);

    /* Often enough for the ring to wrap, and with no call to learn of most completions. */
    for (int round = 0; round < 1100; round++) {
        first = request(IOCB_CMD_PREAD, round % 200 || direct < 0 ? fd : direct, buffer + 2 * PAGE, PAGE, 0);
        buffer[2 * PAGE] = 0;
        submit(&first);
        CHECK(reap_from_ring().obj == (uintptr_t)&first && buffer[2 * PAGE] == 'x');
    }

    char head[7] = "", rest[9] = "";
    struct iovec out[] = {{"mark: ", 6}, {"native\n", 7}}, in[] = {{head, 6}, {rest, 8}};
    CHECK(run(request(IOCB_CMD_PWRITEV, fd, out, 2, PAGE)) == 13 && run(request(IOCB_CMD_PREADV, fd, in, 2, PAGE)) == 13);
    printf("%s|%s", head, rest);
    struct iocb bad = request(IOCB_CMD_PREAD, -1, buffer, 1, 0), *three[] = {&first, &bad, &first};
    struct io_event events[3];
    CHECK(syscall(SYS_io_submit, context, 3, three) == 1 && get_events(1, 3, events, NULL) == 1);
    FAILS_WITH(EBADF, syscall(SYS_io_submit, context, 2, three + 1));

    /* Natively an ignored signal wakes nobody. */
    signal(SIGALRM, SIG_IGN);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 4000}, {0, 4000}}, NULL) == 0);
    struct iocb polling = request(IOCB_CMD_POLL, ends[0], (void *)POLLIN, 0, 0);
    submit(&polling);
    CHECK(get_events(1, 1, events, &(struct timespec){0, 10000000}) == 0);
    FAILS_WITH(EINPROGRESS, syscall(SYS_io_cancel, context, &polling, events));
    CHECK(get_events(1, 1, events, NULL) == 1);
    submit(&first);
    submit(&polling);
    pid_t child = fork();
    if (child == 0) _exit(usleep(15000) || write(ends[1], "x", 1) != 1);
    CHECK(get_events(2, 3, events, NULL) == 2 && events[1].res & POLLIN && status_of(child) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){}, NULL) == 0);

    pthread_t reaper = start_thread(reap_all, NULL);
    for (int i = 0; i < 200; i++) {
        first = request(IOCB_CMD_PREAD, fd, buffer + PAGE + i, 1, i);
        submit(&first);
    }
    join_thread(reaper);

    char *mapped = map(PAGE, MAP_SHARED, fd);
    CHECK(run(request(IOCB_CMD_PWRITE, fd, "mapped", 7, 0)) == 7);
    SAY("%s", mapped);
    CHECK(fcntl(1, F_SETFL, O_APPEND) == 0 && run(request(IOCB_CMD_PWRITE, 1, "to stdout\n", 10, 0)) == 10);
    CHECK(syscall(SYS_io_destroy, context) == 0);
    FAILS_WITH(ENOMEM, msync((void *)context, PAGE, MS_ASYNC));
    FAILS_WITH(EINVAL, get_events(0, 1, events, NULL));
    SAY("done");
}
