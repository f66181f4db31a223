// Reads a secret from stdin, and does with it what the argument says, never holding it in a register
// at a syscall. So only a check of memory can tell that it has changed.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static struct sockaddr_un address = {AF_UNIX};

// Keeps to the fast path.
static void work_for(double seconds) {
    while (clock() < seconds * CLOCKS_PER_SEC)
        for (volatile int i = 0; i < 10000; i++) {}
}

__attribute__((noinline)) static void hand_over(const char *how, char *secret, size_t length) {
    int pair[2];
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    struct iovec pieces[] = {{"header", 6}, {secret, length}};
    struct mmsghdr messages[] = {{{.msg_iov = pieces, .msg_iovlen = 1}},
                                 {{.msg_iov = pieces, .msg_iovlen = 2}}};
    if (!strcmp(how, "write")) write(pair[0], secret, length);
    if (!strcmp(how, "padded")) write(pair[0], secret, length + 8);
    if (!strcmp(how, "writev")) writev(pair[0], pieces, 2);
    if (!strcmp(how, "sendmmsg")) sendmmsg(pair[0], messages, 2, 0);
    if (!strcmp(how, "rename")) rename("missing", secret);
    if (!strcmp(how, "connect")) connect(pair[0], (void *)&address, sizeof address);
    if (!strcmp(how, "execve")) execl("missing", "missing", secret, NULL);
    if (!strcmp(how, "crash")) raise(SIGTERM);
    if (!strcmp(how, "work")) work_for(1.2);
    puts("done");
}

int main(int argc, char **argv) {
    (void)argc;
    syscall(SYS_prctl, 0x7ead, 0, 0, 0, 0);
    hand_over(argv[1], address.sun_path, read(0, address.sun_path, 50));
    return 0;
}
