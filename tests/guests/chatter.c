/* chatter LINES [TROUBLE]: prints lines, for each of which it takes 64 KiB of random data. Halfway,
 * it maps a `large` file or runs `i386`; or it may `wait` at the end for ever. */
#include "guest.h"
#include <sys/random.h>

static char data[64 << 10];

int main(int argc, char **argv) {
    int lines = atoi(argv[1]);
    const char *trouble = argc > 2 ? argv[2] : "";
    for (int line = 0; line < lines; line++) {
        CHECK(getrandom(data, sizeof data, 0) == sizeof data);
        SAY("line %d: %d", line, data[0]);
        if (line == lines / 2 && strcmp(trouble, "large") == 0) {
            int file = memfd_create("large", 0);
            for (int piece = 0; piece < 320; piece++)
                CHECK(write(file, data, sizeof data) == sizeof data);
            map(320 * sizeof data, MAP_PRIVATE, file);
        }
        if (line == lines / 2 && strcmp(trouble, "i386") == 0) {
            for (int twice = 0; twice < 2; twice++) {
                pid_t child = fork();
                if (child == 0)
                    _exit(execl("./i386", "i386", NULL));
                CHECK(status_of(child) == 0);
            }
        }
    }
    SAY("done %d", getpid());
    while (strcmp(trouble, "wait") == 0)
        pause();
    return 3;
}
