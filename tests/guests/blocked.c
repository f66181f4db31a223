/* One thread counts to three, all while the other is in one labelled syscall. */
#include "guest.h"

enum { MORE_THAN_A_PIPE_HOLDS = 2 << 20 };
char bytes[MORE_THAN_A_PIPE_HOLDS];
int ends[2];
long counter;

static void *count(void *unused) {
    char received[PAGE];
    CHECK(read(ends[0], received, 1) == 1);
    while (counter < 3)
        counter++;
    while (read(ends[0], received, sizeof received) > 0) {}
    return NULL;
}

int main(void) {
    CHECK(pipe(ends) == 0);
    pthread_t thread = start_thread(count, NULL);
    long result = SYS_write;
    __asm__ volatile(".globl at_call, after_call; at_call: syscall; after_call:"
                     : "+a"(result)
                     : "D"(ends[1]), "S"(bytes), "d"(sizeof bytes)
                     : "rcx", "r11", "memory");
    close(ends[1]);
    join_thread(thread);
}
