/* refusing COMMAND...: runs a command under a filter that refuses some calls, as containers do. */
#include "guest.h"
#include "filter.h"

int main(int argc, char **argv) {
    CHECK(0 == INSTALL(0, LOAD(NUMBER),
        IF(SYS_clone3, 1), FAIL(ENOSYS),
        IF(SYS_unshare, 1), FAIL(EPERM),
        IF(SYS_pidfd_getfd, 1), FAIL(EPERM),
        IF(SYS_userfaultfd, 1), FAIL(EPERM),
        IF(SYS_umask, 3), LOAD(FIRST_ARGUMENT), IF(0123, 1), FAIL(EDOM),
        ALLOW));
    if (getenv("NO_DISPATCH"))
        CHECK(0 == INSTALL(0, LOAD(NUMBER), IF(SYS_prctl, 3), LOAD(FIRST_ARGUMENT),
            IF(PR_SET_SYSCALL_USER_DISPATCH, 1), FAIL(EINVAL), ALLOW));
    CHECK(execvp(argv[1], argv + 1) == 0);
}
