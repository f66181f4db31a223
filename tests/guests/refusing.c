/* refusing COMMAND...: runs a command under a filter that refuses some calls, as containers do. */
#include "guest.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#define LOAD(offset) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)
#define IF(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))

int main(int argc, char **argv) {
    struct sock_filter filter[] = {
        LOAD(0),
        IF(SYS_clone3, 1), FAIL(ENOSYS),
        IF(SYS_unshare, 1), FAIL(EPERM),
        IF(SYS_pidfd_getfd, 1), FAIL(EPERM),
        IF(SYS_userfaultfd, 1), FAIL(EPERM),
        IF(SYS_umask, 3), LOAD(16), IF(0123, 1), FAIL(EDOM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
    CHECK(execvp(argv[1], argv + 1) == 0);
}
