/* Unix sockets with a passed descriptor, then TCP and UDP to itself over loopback. */
#include "guest.h"
#include <arpa/inet.h>
#include <sys/socket.h>

static void pass_descriptor(void) {
    int pair[2], ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && pipe(ends) == 0);
    char text[8] = "take", control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8))) = "";
    struct msghdr message = {.msg_iov = &(struct iovec){text, sizeof text}, .msg_iovlen = 1,
                             .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &ends[1], sizeof(int));
    CHECK(sendmsg(pair[0], &message, 0) == sizeof text);

    memset(text, 0, sizeof text);
    memset(control, 0, sizeof control);
    CHECK(recvmsg(pair[1], &message, 0) == sizeof text && header->cmsg_type == SCM_RIGHTS);
    int passed;
    memcpy(&passed, CMSG_DATA(header), sizeof passed);
    CHECK(write(passed, "n", 1) == 1 && read(ends[0], text + 4, 1) == 1);
    SAY("%s", text);
}

static int bound(int type, struct sockaddr_in *address) {
    int fd = socket(AF_INET, type, 0);
    *address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    CHECK(bind(fd, (void *)address, sizeof *address) == 0);
    CHECK(getsockname(fd, (void *)address, &(socklen_t){sizeof *address}) == 0);
    return fd;
}

/* Sends more than a socket holds, so that both ends block in turn. */
static void *flood(void *address) {
    static char block[16 << 20];
    memset(block, 1, sizeof block);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(fd, address, sizeof(struct sockaddr_in)) == 0);
    CHECK(send(fd, block, sizeof block, 0) == sizeof block && close(fd) == 0);
    return NULL;
}

static void stream(void) {
    struct sockaddr_in address, peer;
    int listener = bound(SOCK_STREAM, &address), type;
    CHECK(listen(listener, 1) == 0);
    pthread_t sender = start_thread(flood, &address);
    int fd = accept4(listener, (void *)&peer, &(socklen_t){sizeof peer}, SOCK_CLOEXEC);
    CHECK(getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) == 0);
    char block[32768];
    long sum = 0;
    for (long count; (count = recv(fd, block, sizeof block, 0)) > 0;)
        while (count > 0)
            sum += block[--count];
    join_thread(sender);
    SAY("type %d, sum %ld from %s", type, sum, inet_ntoa(peer.sin_addr));
}

static void datagram(void) {
    struct sockaddr_in address, peer;
    int fd = bound(SOCK_DGRAM, &address);
    char text[8] = "-------";
    CHECK(sendto(fd, "datagram", 8, 0, (void *)&address, sizeof address) == 8);
    CHECK(recvfrom(fd, text, 4, MSG_TRUNC, (void *)&peer, &(socklen_t){sizeof peer}) == 8);
    CHECK(peer.sin_port == address.sin_port);
    SAY("%s", text);
}

int main(void) {
    pass_descriptor();
    stream();
    datagram();
}
