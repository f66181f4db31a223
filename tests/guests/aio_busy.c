/* aio_busy ROUNDS [ticking]: keeps reads and writes of native AIO in flight, and checks each of them. */
#include "guest.h"

#include <linux/aio_abi.h>
#include <sys/time.h>

enum { DEPTH = 6, BLOCKS = 61 };

static struct iocb requests[DEPTH];
static long buffers[DEPTH][PAGE / sizeof(long)];
static aio_context_t context;
static int fd;

static void tick(int signal, siginfo_t *info, void *unused) {}

/* Each block of the file begins with its number. */
static struct iocb *prepare(long slot, long round) {
    int is_write = round < BLOCKS || round % 7 == 0;
    buffers[slot][0] = is_write ? round % BLOCKS : -1;
    requests[slot] = (struct iocb){.aio_data = slot, .aio_lio_opcode = is_write ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD,
        .aio_fildes = fd, .aio_buf = (uintptr_t)buffers[slot], .aio_nbytes = PAGE, .aio_offset = round % BLOCKS * PAGE};
    return &requests[slot];
}

int main(int argc, char **argv) {
    CHECK(syscall(SYS_io_setup, DEPTH, &context) == 0 && (fd = open("blocks", O_RDWR | O_CREAT, 0600)) >= 0);
    if (argc > 2) {
        handle(SIGALRM, tick, SA_RESTART);
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL) == 0);
    }
    struct iocb *batch[DEPTH + 1], bad = {.aio_fildes = -1, .aio_buf = (uintptr_t)buffers, .aio_nbytes = 1};
    long round = 0, count = 0, reaped = 0;
    for (; count < DEPTH; count++) batch[count] = prepare(count, round++);
    while (round < atol(argv[1])) {
        /* The kernel takes all but the last. */
        batch[count] = &bad;
        CHECK(count == 0 || syscall(SYS_io_submit, context, count + round % 2, batch) == count);
        struct io_event events[4];
        count = syscall(SYS_io_getevents, context, round % 3, 4, events, NULL);
        /* Buffered requests are done once they are submitted, so there is no wait for a signal to end. */
        CHECK(count > 0);
        for (long i = 0; i < count; i++, reaped++) {
            long slot = events[i].data;
            CHECK(events[i].obj == (uintptr_t)&requests[slot] && events[i].res == PAGE);
            CHECK(buffers[slot][0] == requests[slot].aio_offset / PAGE);
            batch[i] = prepare(slot, round++);
        }
    }
    CHECK(round - reaped == DEPTH);
    /* These are left to the supervisor. */
    for (round = 0; round < (argc > 2 ? 60 : 2); round++) {
        FAILS_WITH(EFAULT, syscall(round % 2 ? SYS_io_pgetevents : SYS_io_getevents, context, 1, 1, (void *)8, NULL, NULL));
    }
    SAY("done");
}
