/* A filter that looks at arguments, under a loop of calls that it mostly allows. */
#include "guest.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>

/* Refuses the call if this argument has this value. */
static void refuse(int number, int argument, int value) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * argument),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EXDEV),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof code / sizeof *code, code};
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

static int is_refused(long offset, int whence) {
    return lseek(-1, offset, whence) == -1 && errno == EXDEV;
}

int main(void) {
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    refuse(SYS_lseek, 2, SEEK_END);
    for (long lap = 0; lap < 10000; lap++) {
        CHECK(!is_refused(lap, SEEK_SET));
        CHECK(lap % 1000 != 0 || is_refused(lap, SEEK_END));
    }
    refuse(SYS_lseek, 1, 7);
    for (long lap = 0; lap < 200; lap++)
        CHECK(is_refused(lap % 50, SEEK_SET) == (lap % 50 == 7));
    SAY("judged");
}
