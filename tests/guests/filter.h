/* Writing and installing seccomp filters. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

enum { NUMBER = 0, SITE = 8, FIRST_ARGUMENT = 16 };

#define LOAD(offset) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)
#define IF(value, length) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, length)
#define GIVE(verdict) BPF_STMT(BPF_RET | BPF_K, verdict)
#define FAIL(error) GIVE(SECCOMP_RET_ERRNO | (error))
#define ALLOW GIVE(SECCOMP_RET_ALLOW)

#define INSTALL(flags, ...) ({ \
        struct sock_filter code[] = {__VA_ARGS__}; \
        struct sock_fprog program = {sizeof code / sizeof *code, code}; \
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); \
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program); \
    })
