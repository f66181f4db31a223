/* A program's own seccomp filters, which hold while it is recorded and after its trace has ended. */
#include "cases.h"
#include "filter.h"
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>

#define ON(call, verdict) CHECK(INSTALL(0, LOAD(NUMBER), IF(call, 1), GIVE(verdict), ALLOW) == 0)
#define PASS(call) IF(call, 1), ALLOW
#define KILL GIVE(SECCOMP_RET_KILL_PROCESS)

/* When the trace ends: "never", or "before" or "after" the filter is installed. */
static const char *ending;

/* The recorder gives up on a thread that sets the trap flag. */
static void end_trace_if(const char *now) {
    if (strcmp(ending, now) == 0)
        __asm__ volatile("lea -128(%%rsp), %%rsp; pushf; orw $0x100, (%%rsp); popf; nop;"
                         "pushf; andw $~0x100, (%%rsp); popf; lea 128(%%rsp), %%rsp" ::: "cc");
}

static void nothing(int signal, siginfo_t *info, void *context) {}

static void verdicts(void) {
    end_trace_if("before");
    ON(SYS_mkdir, SECCOMP_RET_ERRNO | EDOM);
    ON(SYS_rmdir, SECCOMP_RET_TRACE);
    ON(SYS_umask, SECCOMP_RET_KILL_PROCESS);
    end_trace_if("after");
    FAILS_WITH(EDOM, mkdir("made", 0700));
    FAILS_WITH(ENOSYS, rmdir("."));
    CHECK(status_of(IN_CHILD(umask(0))) == 128 + SIGSYS);
    execl("./sandboxed", "sandboxed", "next_program", NULL);
}

static void next_program(void) {
    FAILS_WITH(EDOM, mkdir("made", 0700));
    ON(SYS_getsid, SECCOMP_RET_ERRNO | ERANGE);
    FAILS_WITH(ERANGE, getsid(0));
}

static void strict(void) {
    end_trace_if("before");
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) != 0)
        return;
    end_trace_if("after");
    CHECK(write(1, "strict\n", 7) == 7);
    mkdir("made", 0700);
}

static int ends[2];

static void *try_mkdir(void *unused) {
    char byte;
    CHECK(read(ends[0], &byte, 1) == 1);
    FAILS_WITH(EDOM, mkdir("made", 0700));
    return NULL;
}

static void synchronized(void) {
    CHECK(pipe(ends) == 0);
    pthread_t threads[] = {start_thread(try_mkdir, NULL), start_thread(try_mkdir, NULL)};
    usleep(20000);
    end_trace_if("before");
    CHECK(INSTALL(SECCOMP_FILTER_FLAG_TSYNC, LOAD(NUMBER), IF(SYS_mkdir, 1), FAIL(EDOM), ALLOW) == 0);
    end_trace_if("after");
    CHECK(write(ends[1], "go", 2) == 2);
    join_thread(threads[0]), join_thread(threads[1]);
}

static void *idle(void *unused) { return pause(), unused; }

/* The filter kills for any call that the program does not make natively, or not in this form. */
static void narrow(void) {
    static char bytes[1 << 20];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pid_t parent = getpid();
    IN_CHILD(close(ends[0]); for (int i = 0; i < 20; i++) usleep(5000), kill(parent, SIGWINCH);
             write(ends[1], "x", 1); while (read(ends[1], bytes, sizeof bytes) > 0));
    start_thread(idle, NULL);
    end_trace_if("before");
    CHECK(INSTALL(0, LOAD(NUMBER), PASS(SYS_write), PASS(SYS_poll), PASS(SYS_exit_group),
                  PASS(SYS_rt_sigreturn), IF(SYS_read, 3), LOAD(FIRST_ARGUMENT + 8),
                  IF((uint32_t)(uintptr_t)bytes, 1), ALLOW, KILL) == 0);
    end_trace_if("after");
    for (int i = 0; i < 3; i++) {
        CHECK(clock_gettime(CLOCK_REALTIME_COARSE, &(struct timespec){0}) == 0 && time(NULL) > 0);
        CHECK(poll(NULL, 0, 10) == 0);
    }
    CHECK(write(ends[0], bytes, sizeof bytes) > 0 && read(ends[0], bytes, 1) == 1);
}

static void listener(void) {
    end_trace_if("before");
    int fd = INSTALL(SECCOMP_FILTER_FLAG_NEW_LISTENER, LOAD(NUMBER), IF(SYS_mkdir, 1),
                     GIVE(SECCOMP_RET_USER_NOTIF), ALLOW);
    CHECK(fd > 0 && close(fd) == 0);
    end_trace_if("after");
    if (strcmp(ending, "never") != 0)
        FAILS_WITH(ENOSYS, mkdir("made", 0700));
}

/* Tries every `syscall` instruction in the first pages of the recorder's code. */
static void jumps(void) {
    const uint8_t *code = (const uint8_t *)0x551000000000;
    int sites = 0;
    ON(SYS_mkdir, SECCOMP_RET_ERRNO | EDOM);
    for (const uint8_t *site = code; site < code + 2 * PAGE; site++) {
        if (site[0] != 0x0f || site[1] != 0x05)
            continue;
        sites++;
        /* Whatever follows the instruction, the child crashes or exits soon. */
        status_of(IN_CHILD(alarm(1); __asm__ volatile("lea 1f(%%rip), %%rbx; call *%%rdx; 1:" ::
            "a"(SYS_mkdir), "D"("made"), "S"(0700), "d"(site) : "rbx", "rcx", "r11", "memory")));
        FAILS_WITH(ENOENT, access("made", F_OK));
    }
    CHECK(sites >= 4);
}

int main(int argc, char **argv) {
    ending = getenv("ENDING");
    handle(SIGTRAP, nothing, 0);
    CASE(verdicts);
    CASE(strict);
    CASE(synchronized);
    CASE(narrow);
    CASE(listener);
    if (argc > 1) {
        CASE(next_program);
        CASE(jumps);
    }
}
