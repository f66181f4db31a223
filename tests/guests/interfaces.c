/* Interfaces that need the recorder's help. Where the kernel refuses one, that is printed. */
#include "cases.h"
#include <linux/ethtool.h>
#include <linux/perf_event.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <termios.h>

enum { DISPATCH = 59, SET_MDWE = 65 };

static volatile char selector;

long foreign(long number);
extern char foreign_end[];
asm(".text; foreign: mov %rdi, %rax; syscall; foreign_end: ret");

static void on_dispatch(int signal, siginfo_t *info, void *context) {
    greg_t *rax = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX];
    CHECK(info->si_code == 2 && info->si_call_addr == foreign_end && *rax == info->si_syscall);
    *rax += 1000;
}

/* All that lies above this program is spared, which includes libc. */
static void start_dispatch(void) {
    handle(SIGSYS, on_dispatch, 0);
    CHECK(foreign(SYS_getpid) == getpid());
    if (prctl(DISPATCH, 1, foreign_end + 1, 1UL << 47, &selector))
        SAY("no dispatch"), _exit(0);
    CHECK(foreign(SYS_getpid) == getpid());
    selector = 1;
}

static void dispatch(void) {
    start_dispatch();
    CHECK(foreign(SYS_getpid) == SYS_getpid + 1000 && foreign(7777) == 8777 && getppid() > 0);
    CHECK(status_of(IN_CHILD(_exit(foreign(SYS_getpid) != getpid()))) == 0);
    FAILS_WITH(EINVAL, prctl(DISPATCH, 0, 0, 0, &selector));
    FAILS_WITH(EINVAL, prctl(DISPATCH, 9, 0, 0, 0));
    CHECK(prctl(DISPATCH, 0, 0, 0, 0) == 0 && foreign(SYS_getpid) == getpid());
}

static void bad_selector(void) {
    start_dispatch();
    selector = 2, foreign(SYS_getpid);
}

static void ethtool(void) {
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    unsigned commands[] = {ETHTOOL_GLINK, ETHTOOL_GDRVINFO, ETHTOOL_GET_TS_INFO, ETHTOOL_GFEATURES, ETHTOOL_GSG};
    for (int index = 0; index < 5; index++) {
        unsigned answer[64] = {commands[index], 4}, sum = 0;
        struct ifreq request = {.ifr_name = "lo:1", .ifr_data = (void *)answer};
        int result = ioctl(fd, SIOCETHTOOL, &request);
        for (int word = 0; word < 64; word++)
            sum = sum * 31 + answer[word];
        SAY("%s: %d, %x", request.ifr_name, result, sum);
    }
}

static void counting(void) {
    struct perf_event_attr faults = {PERF_TYPE_SOFTWARE, sizeof faults, PERF_COUNT_SW_PAGE_FAULTS, .disabled = 1,
                                     .exclude_kernel = 1};
    long fd = syscall(SYS_perf_event_open, &faults, 0, -1, -1, 0), count;
    if (fd < 0)
        SAY("no counter: %d", errno), _exit(0);
    CHECK(ioctl(fd, PERF_EVENT_IOC_ENABLE, 0) == 0);
    memset(map(20 * PAGE, ANONYMOUS, -1), 1, 20 * PAGE);
    CHECK(read(fd, &count, 8) == 8 && count >= 20);
}

static void faulting_is_hidden(void) {
    enum { GET_CPUID = 0x1011 };
    int mode;
    CHECK(prctl(PR_SET_TSC, PR_TSC_ENABLE) == 0 && prctl(PR_GET_TSC, &mode) == 0 && mode == PR_TSC_ENABLE);
    FAILS_WITH(EFAULT, prctl(PR_GET_TSC, NULL));
    CHECK(syscall(SYS_arch_prctl, GET_CPUID, 0) == 1 && __builtin_ia32_rdtsc() != 0);
}

static void no_writable_code(void) {
    if (prctl(SET_MDWE, 1, 0, 0, 0))
        SAY("no MDWE"), _exit(0);
    FAILS_WITH(EACCES, mmap(NULL, PAGE, PROT_WRITE | PROT_EXEC, ANONYMOUS, -1, 0));
    FAILS_WITH(EACCES, mprotect(map(PAGE, ANONYMOUS, -1), PAGE, PROT_EXEC));
    execlp("echo", "echo", "still runs", NULL);
}

/* The reader waits for four bytes, and a signal that it ignores comes after the first two. */
static void read_in_halves(int from, int to) {
    char bytes[16];
    pid_t parent = getpid();
    pid_t child = IN_CHILD(CHECK(write(to, "ab", 2) == 2); usleep(20000), kill(parent, SIGWINCH), usleep(20000);
                           CHECK(write(to, "cd", 2) == 2));
    CHECK(read(from, bytes, sizeof bytes) == 4 && !memcmp(bytes, "abcd", 4) && status_of(child) == 0);
}

static void least_reads(void) {
    int pair[2], master = posix_openpt(O_RDWR | O_NOCTTY);
    struct termios raw;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && unlockpt(master) == 0);
    CHECK(setsockopt(pair[0], SOL_SOCKET, SO_RCVLOWAT, &(int){4}, sizeof(int)) == 0);
    read_in_halves(pair[0], pair[1]);
    int slave = open(ptsname(master), O_RDWR | O_NOCTTY);
    tcgetattr(slave, &raw), cfmakeraw(&raw), raw.c_cc[VMIN] = 4, tcsetattr(slave, TCSANOW, &raw);
    read_in_halves(slave, master);
}

static void no_core(void) {
    struct rlimit limit;
    int status;
    getrlimit(RLIMIT_CORE, &limit);
    limit.rlim_cur = limit.rlim_max;
    waitpid(IN_CHILD(setrlimit(RLIMIT_CORE, &limit), prctl(PR_SET_DUMPABLE, 0), abort()), &status, 0);
    CHECK(WIFSIGNALED(status) && !WCOREDUMP(status));
}

/* Run only by name. The trace ends at a 32-bit `getpgrp`, and the kernel takes the dispatch over. */
static void outliving(void) {
    long group = 65;
    start_dispatch();
    selector = 0;
    asm volatile("int $0x80" : "+a"(group));
    selector = 1;
    SAY("%d %ld", group == getpgrp(), foreign(SYS_getpid));
}

int main(int argc, char **argv) {
    if (!argv[1] || !strcmp(argv[1], "no_core"))
        SAY("no_core: status %d", status_of(IN_CHILD(no_core())));
    CASE(dispatch);
    CASE(bad_selector);
    CASE(ethtool);
    CASE(counting);
    CASE(faulting_is_hidden);
    CASE(no_writable_code);
    CASE(least_reads);
    if (argc > 1)
        CASE(outliving);
}
