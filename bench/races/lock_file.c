/* Two processes each find that a lock file is missing, and each create it. */
#include "race.h"

static int take(const char *name) {
    if (access(name, F_OK) == 0)
        return 0;
    return open(name, O_WRONLY | O_CREAT | (IS_FIXED ? O_EXCL : 0), 0600) >= 0;
}

int main(void) {
    char name[32];
    snprintf(name, sizeof name, "lock-%d", getpid());
    pid_t child = fork();
    if (child == 0) {
        work(10000);
        return take(name);
    }
    int owners = take(name);
    owners += status_of(child);
    unlink(name);
    return owners != 1;
}
