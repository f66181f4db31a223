/* Sends a line that starts with "mark" in each way that a program can, and reads some of them back. */
#include "guest.h"
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>

#define TEXT(text) text, sizeof text - 1

static void put(int fd, const char *text) { CHECK(write(fd, text, strlen(text)) == strlen(text)); }

static void files(void) {
    int log = open("a log", O_CREAT | O_RDWR, 0600), copy = dup(log);
    put(log, "mark: in three");
    put(2, "mark: between\ta\x1b[2J\xff\n");
    put(copy, " writes");
    close(log);
    put(copy, "\nnothing\n");
    struct iovec pieces[] = {{TEXT("")}, {TEXT("ma")}, {TEXT("rk: gathered\n")}};
    CHECK(writev(copy, pieces, 3) == 15);
    CHECK(pwrite(copy, TEXT("ma"), 100) == 2 && pwrite(copy, TEXT("rk: apart"), 200) == 9);
    CHECK(write(open("/dev/null", O_WRONLY), (void *)8, 5) == 5);
    CHECK(write(open("/dev/full", O_WRONLY), TEXT("mark: refused\n")) == -1);

    size_t size = 5 << 20;
    char *large = memset(malloc(size), '\n', size);
    memcpy(large + size - 20, TEXT("mark: large"));
    CHECK(write(open("large", O_CREAT | O_WRONLY, 0600), large, size) == size);
}

static void datagrams(void) {
    struct sockaddr_un address = {AF_UNIX, "box"};
    int box = socket(AF_UNIX, SOCK_DGRAM, 0), sender = socket(AF_UNIX, SOCK_DGRAM, 0);
    CHECK(bind(box, (void *)&address, sizeof address) == 0);
    CHECK(sendto(sender, TEXT("mark: datagram"), 0, (void *)&address, sizeof address) == 14);
    CHECK(connect(sender, (void *)&address, sizeof address) == 0);
    struct iovec one = {TEXT("mark: one")}, two = {TEXT("mark: two")};
    struct mmsghdr both[] = {{{.msg_iov = &one, .msg_iovlen = 1}}, {{.msg_iov = &two, .msg_iovlen = 1}}};
    CHECK(sendmmsg(sender, both, 2, 0) == 2);
    char buffer[64];
    CHECK(recv(box, buffer, 64, MSG_PEEK) == 14 && recv(box, buffer, 64, 0) == 14);
}

static void from_the_child(int pipe) { put(pipe, "mark: never ended"); }

int main(void) {
    files();
    datagrams();
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        from_the_child(ends[1]);
        _exit(0);
    }
    CHECK(status_of(child) == 0);
    char letter;
    for (int count = 0; count < 17; count++)
        CHECK(read(ends[0], &letter, 1) == 1);
}
