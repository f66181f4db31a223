/* A program's own seccomp filters. */
#include "cases.h"
#include "filter.h"
#include <sys/stat.h>
#include <ucontext.h>

#define ON(call, verdict) CHECK(INSTALL(0, LOAD(NUMBER), IF(call, 1), GIVE(verdict), ALLOW) == 0)
#define ERROR(call) ((call) == -1 ? errno : 0)

static void probes(void) {
    SAY("mode %d, no_new_privs %d", prctl(PR_GET_SECCOMP), prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0));
    FAILS_WITH(EFAULT, prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, NULL));
    FAILS_WITH(EINVAL, syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 1, NULL));
    /* These flags are in every kernel since 5.0. */
    for (int flags = 0; flags < 16; flags++)
        printf("%d ", ERROR(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, NULL)));
    struct sock_fprog allow = {1, (struct sock_filter[]){ALLOW}};
    SAY("unprivileged: %d", ERROR(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &allow)));
}

/* Random programs, most of which are invalid. The rest compute an errno. */
static void random_programs(void) {
    srand(1);
    for (int round = 0; round < 520; round++) {
        int constant = rand() % 4 ? rand() % 5 * 4 : rand();
        struct sock_filter tried = {round % 260, rand() % 3, rand() % 3, constant};
        int installed = INSTALL(0, LOAD(NUMBER), IF(SYS_getpgid, 13), LOAD(FIRST_ARGUMENT),
            IF(round + 1000, 11), BPF_STMT(BPF_ST, 4), BPF_STMT(BPF_LDX | BPF_IMM, 37), tried,
            BPF_STMT(BPF_ALU | BPF_ADD | BPF_X, 0), BPF_STMT(BPF_ALU | BPF_MUL, 3),
            BPF_STMT(BPF_ALU | BPF_XOR, 5), BPF_STMT(BPF_ALU | BPF_AND, 0x7ff),
            BPF_STMT(BPF_ALU | BPF_ADD, 1), BPF_STMT(BPF_ALU | BPF_OR, SECCOMP_RET_ERRNO),
            BPF_STMT(BPF_JMP | BPF_JA, 0), BPF_STMT(BPF_RET | BPF_A, 0), ALLOW);
        int reads_site = tried.code == (BPF_LD | BPF_ABS) && constant / 8 == SITE / 8;
        if (installed == 0 && BPF_CLASS(tried.code) != BPF_RET && !reads_site)
            printf("%x:%d ", tried.code, ERROR(syscall(SYS_getpgid, round + 1000)));
    }
    SAY("done");
}

static void verdicts(void) {
    for (int warm = 0; warm < 3; warm++)
        getppid(), syscall(SYS_getuid);
    ON(SYS_getppid, SECCOMP_RET_ERRNO | EDOM);
    ON(SYS_getppid, SECCOMP_RET_ERRNO | ERANGE);
    ON(SYS_getppid, SECCOMP_RET_LOG);
    ON(SYS_getuid, SECCOMP_RET_TRACE);
    ON(SYS_getgid, SECCOMP_RET_LOG);
    ON(SYS_clock_gettime, SECCOMP_RET_ERRNO | EDOM);
    CHECK(getppid() == -ERANGE);
    FAILS_WITH(ENOSYS, syscall(SYS_getuid));
    FAILS_WITH(EDOM, syscall(SYS_clock_gettime, CLOCK_REALTIME, &(struct timespec){0}));
    CHECK(clock_gettime(CLOCK_REALTIME_COARSE, &(struct timespec){0}) == 0);
    CHECK(syscall(SYS_getgid) >= 0 && prctl(PR_GET_SECCOMP) == 2);
    ON(SYS_mkdir, SECCOMP_RET_ERRNO | EDOM);
    execlp("mkdir", "mkdir", "folder", NULL);
}

static void emulate(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(info->si_call_addr == (void *)registers[REG_RIP] && registers[REG_RAX] == SYS_umask);
    CHECK(memcmp((char *)info->si_call_addr - 2, "\x0f\x05", 2) == 0);
    SAY("code %d, data %d, call %d, %x", info->si_code, info->si_errno, info->si_syscall, info->si_arch);
    registers[REG_RAX] = registers[REG_RDI] + 1;
}

static void traps(void) {
    handle(SIGSYS, emulate, 0);
    umask(0), umask(0);
    ON(SYS_umask, SECCOMP_RET_TRAP | 77);
    CHECK(umask(5) == 6 && umask(8) == 9);
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    umask(0);
}

static void *call_umask(void *unused) { return (void *)(long)umask(0); }

static void kills_thread(void) {
    handle(SIGSYS, emulate, 0);
    ON(SYS_umask, SECCOMP_RET_KILL_THREAD);
    join_thread(start_thread(call_umask, NULL));
    SAY("the process lives");
    usleep(100000);
    umask(0);
}

static void kills_process(void) {
    ON(SYS_umask, SECCOMP_RET_KILL_PROCESS);
    join_thread(start_thread(call_umask, NULL));
}

static pthread_barrier_t barrier;

static void *follow(void *strays) {
    if (strays)
        ON(SYS_getuid, SECCOMP_RET_LOG);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return (void *)(long)ERROR(syscall(SYS_getsid, 0));
}

static void synchronizes(void) {
    pthread_barrier_init(&barrier, NULL, 2);
    for (long strays = 0; strays < 2; strays++) {
        pthread_t thread = start_thread(follow, (void *)strays);
        pthread_barrier_wait(&barrier);
        long result = INSTALL(SECCOMP_FILTER_FLAG_TSYNC, LOAD(NUMBER), IF(SYS_getsid, 1), FAIL(50 + strays), ALLOW);
        pthread_barrier_wait(&barrier);
        SAY("synchronized: %d, error %ld", result == 0, (long)join_thread(thread));
    }
}

static void strict(void) {
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0 && write(1, "strict\n", 7) == 7)
        getppid();
}

int main(int argc, char **argv) {
    CASE(probes);
    CASE(random_programs);
    CASE(verdicts);
    CASE(traps);
    CASE(kills_thread);
    CASE(kills_process);
    CASE(synchronizes);
    CASE(strict);
}
