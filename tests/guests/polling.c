/* poll, select and epoll: each times out once, and is then woken by another thread. */
#include "guest.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

static int event;

static int by_poll(int milliseconds) {
    struct pollfd fds[] = {{-1, POLLIN}, {event, POLLIN}};
    return poll(fds, 2, milliseconds) * 100 + fds[1].revents;
}

static int by_select(int milliseconds) {
    fd_set set;
    FD_ZERO(&set);
    FD_SET(event, &set);
    struct timeval limit = {milliseconds / 1000, milliseconds % 1000 * 1000};
    int count = select(event + 1, &set, NULL, NULL, &limit);
    return count * 100 + FD_ISSET(event, &set);
}

static int by_epoll(int milliseconds) {
    int epoll = epoll_create1(0);
    struct epoll_event ready[4] = {0};
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, event, &(struct epoll_event){EPOLLIN, {.u32 = 42}}) == 0);
    int count = epoll_wait(epoll, ready, 4, milliseconds);
    return count * 100 + ready[0].data.u32;
}

static void *wake(void *unused) {
    usleep(5000);
    CHECK(eventfd_write(event, 1) == 0);
    return NULL;
}

int main(void) {
    int (*ways[])(int) = {by_poll, by_select, by_epoll};
    event = eventfd(0, 0);
    for (int i = 0; i < 6; i++) {
        SAY("idle: %d", ways[i % 3](2));
        pthread_t waker = start_thread(wake, NULL);
        SAY("woken: %d", ways[i % 3](60000));
        CHECK(eventfd_read(event, &(eventfd_t){0}) == 0);
        join_thread(waker);
    }
}
