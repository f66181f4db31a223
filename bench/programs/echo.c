/* An echo server on liburing, with multishot requests and a ring of buffers. It serves CLIENTS connections. */
#include <arpa/inet.h>
#include <liburing.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PORT = 7007, CLIENTS = 8, BUFFERS = 64, SIZE = 2048 };
enum kind { ACCEPT, RECEIVE, SEND, CLOSE };

static struct io_uring ring;
static struct io_uring_buf_ring *provided;
static char buffers[BUFFERS][SIZE];

static void check(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "cannot %s\n", what);
        exit(1);
    }
}

static void name(struct io_uring_sqe *sqe, enum kind kind, unsigned subject) {
    io_uring_sqe_set_data64(sqe, (__u64)subject << 8 | kind);
}

static void provide(int id) {
    io_uring_buf_ring_add(provided, buffers[id], SIZE, id, BUFFERS - 1, 0);
    io_uring_buf_ring_advance(provided, 1);
}

static void receive(int fd) {
    struct io_uring_sqe *sqe = io_uring_get_sqe(&ring);
    io_uring_prep_recv_multishot(sqe, fd, NULL, 0, 0);
    sqe->flags |= IOSQE_BUFFER_SELECT;
    sqe->buf_group = 0;
    name(sqe, RECEIVE, fd);
}

int main(void) {
    struct sockaddr_in address = {AF_INET, htons(PORT), {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    check(!bind(listener, (void *)&address, sizeof address) && !listen(listener, CLIENTS), "listen");
    provided = aligned_alloc(4096, 4096);
    provided->tail = 0;
    struct io_uring_buf_reg wanted = {.ring_addr = (__u64)provided, .ring_entries = BUFFERS};
    check(!io_uring_queue_init(256, &ring, 0) && !io_uring_register_buf_ring(&ring, &wanted, 0), "set up");
    for (int id = 0; id < BUFFERS; id++) provide(id);
    struct io_uring_sqe *sqe = io_uring_get_sqe(&ring);
    io_uring_prep_multishot_accept(sqe, listener, NULL, NULL, 0);
    name(sqe, ACCEPT, 0);

    long echoed = 0;
    for (int closed = 0; closed < CLIENTS;) {
        struct io_uring_cqe *cqe;
        check(io_uring_submit_and_wait(&ring, 1) >= 0, "submit");
        while (io_uring_peek_cqe(&ring, &cqe) == 0) {
            int result = cqe->res, subject = cqe->user_data >> 8, id = cqe->flags >> IORING_CQE_BUFFER_SHIFT;
            check(result >= 0, "complete a request");
            switch ((enum kind)(cqe->user_data & 0xff)) {
            case ACCEPT:
                receive(result);
                break;
            case RECEIVE:
                sqe = io_uring_get_sqe(&ring);
                if (result == 0) {
                    io_uring_prep_close(sqe, subject);
                    name(sqe, CLOSE, 0);
                    break;
                }
                io_uring_prep_send(sqe, subject, buffers[id], result, MSG_WAITALL);
                name(sqe, SEND, id);
                if (!(cqe->flags & IORING_CQE_F_MORE)) receive(subject);
                break;
            case SEND:
                echoed += result;
                provide(subject);
                break;
            case CLOSE:
                closed++;
            }
            io_uring_cqe_seen(&ring, cqe);
        }
    }
    printf("echoed %ld bytes\n", echoed);
}
