/* Two named threads take strict turns at one counter, and each handles a signal. */
#include "guest.h"
#include <semaphore.h>

sem_t may_go[2];
long counter;
int handled;
__thread long own_index = -1;

static void on_signal(int signal, siginfo_t *info, void *context) {
    handled++;
}

static void take_turn(long index) {
    counter++;
}

static void *work(void *argument) {
    own_index = (long)argument;
    pthread_setname_np(pthread_self(), own_index ? "pong<&>" : "ping");
    for (int turn = 0; turn < 3; turn++) {
        sem_wait(&may_go[own_index]);
        take_turn(own_index);
        if (turn == 1)
            raise(own_index ? SIGUSR1 : SIGALRM);
        sem_post(&may_go[1 - own_index]);
    }
    return NULL;
}

int main(void) {
    handle(SIGUSR1, on_signal, 0);
    handle(SIGALRM, on_signal, 0);
    sem_init(&may_go[0], 0, 1);
    sem_init(&may_go[1], 0, 0);
    pthread_t ping = start_thread(work, (void *)0), pong = start_thread(work, (void *)1);
    join_thread(ping);
    join_thread(pong);
    SAY("pid %d counted %ld", getpid(), counter);
}
