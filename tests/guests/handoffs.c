/* handoffs COUNT pipe|futex: two threads wake each other in turn. */
#include "guest.h"
#include <semaphore.h>

static long count, made;
static int by_pipe, pipes[2][2];
static sem_t turns[2];

static void give_turn(long player) {
    CHECK(by_pipe ? write(pipes[player][1], "", 1) == 1 : sem_post(&turns[player]) == 0);
}

static void *play(void *argument) {
    char token;
    for (long player = (long)argument, turn = player; turn < count; turn += 2) {
        CHECK(by_pipe ? read(pipes[player][0], &token, 1) == 1 : sem_wait(&turns[player]) == 0);
        CHECK(made++ == turn);
        give_turn(!player);
    }
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    count = atol(argv[1]);
    by_pipe = strcmp(argv[2], "pipe") == 0;
    for (int player = 0; player < 2; player++)
        CHECK(pipe(pipes[player]) == 0 && sem_init(&turns[player], 0, 0) == 0);
    pthread_t other = start_thread(play, (void *)1);
    give_turn(0);
    play(0);
    join_thread(other);
    SAY("%ld", made);
}
