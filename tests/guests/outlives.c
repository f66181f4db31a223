/* Depends on all that the recorder redirects, so that it shows whatever a failure fails to put back. */
#include "guest.h"
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>

static volatile sig_atomic_t handled, value;

static void note(int signal, siginfo_t *info, void *context) {
    handled++;
    value = info->si_value.sival_int;
}

static void block(int how, int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK(sigprocmask(how, &set, NULL) == 0);
}

static int is_blocked(int signal) {
    sigset_t set;
    CHECK(sigprocmask(SIG_BLOCK, NULL, &set) == 0);
    return sigismember(&set, signal);
}

static int cores(void) {
    cpu_set_t set;
    CHECK(sched_getaffinity(0, sizeof set, &set) == 0);
    return CPU_COUNT(&set);
}

/* Each of these traps while recording, which would unblock SIGSEGV and take its handler away. */
static void run_trapped_instructions(void) {
    unsigned leaf = 0, vendor, c = 0, d;
    __asm__ volatile("cpuid" : "+a"(leaf), "=b"(vendor), "+c"(c), "=d"(d));
    CHECK(__builtin_ia32_rdtsc() != 0 && vendor != 0);
}

static void files(void) {
    struct sigaction action;
    handle(SIGSEGV, note, 0);
    block(SIG_BLOCK, SIGSEGV);
    run_trapped_instructions();
    int fd = open("file", O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(write(fd, "one", 3) == 3);
    char *view = map(PAGE, MAP_SHARED, fd), text[8] = "";
    CHECK(write(fd, "two", 3) == 3 && lseek(fd, 0, SEEK_SET) == 0 && read(fd, text, 7) == 6);
    FAILS_WITH(EFAULT, syscall(SYS_getcwd, 8, 100));
    run_trapped_instructions();
    CHECK(sigaction(SIGSEGV, NULL, &action) == 0 && action.sa_sigaction == note);
    SAY("%s %s, blocked %d, next descriptor %d", view, text, is_blocked(SIGSEGV), dup(fd));
}

static void signals(void) {
    handle(SIGRTMIN, note, 0);
    handle(SIGALRM, note, 0);
    CHECK(sigqueue(getpid(), SIGRTMIN, (union sigval){42}) == 0);
    SAY("handled %d, with %d", handled, value);
    /* This one comes between syscalls, and the next in a wait. */
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 3000}, NULL) == 0);
    while (handled < 2)
        ;
    sigset_t none;
    sigemptyset(&none);
    block(SIG_BLOCK, SIGALRM);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 1000}, NULL) == 0);
    FAILS_WITH(EINTR, sigsuspend(&none));
    SAY("handled %d, blocked %d and %d", handled, is_blocked(SIGALRM), is_blocked(SIGTERM));
}

static void forged(void) {
    siginfo_t info = {.si_signo = SIGFPE, .si_code = FPE_INTDIV};
    sigset_t pending;
    block(SIG_BLOCK, SIGFPE);
    CHECK(syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), SIGFPE, &info) == 0);
    run_trapped_instructions();
    CHECK(sigpending(&pending) == 0);
    SAY("pending %d", sigismember(&pending, SIGFPE));
}

static void processes(char *self) {
    int ends[2], *shared = map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
    char text[16] = "";
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        *shared = 5;
        run_trapped_instructions();
        dup2(ends[1], 1);
        execl(self, self, "child", NULL);
    }
    CHECK(read(ends[0], text, sizeof text - 1) > 0);
    int status = status_of(child);
    SAY("%s stored %d, status %d, %d cores", text, *shared, status, cores());
}

enum { CLIENTS = 2, REQUEST = 300 << 10, ROUNDS = 3 };

/* A request is more than a socket holds, so its write blocks part-way. */
static void *client(void *end) {
    static _Thread_local char request[REQUEST];
    long sum = 0, reply;
    for (int round = 0; round < ROUNDS; round++) {
        struct pollfd wait = {(long)end, POLLIN};
        memset(request, round + 1, REQUEST);
        CHECK(write(wait.fd, request, REQUEST) == REQUEST);
        CHECK(poll(&wait, 1, 60000) == 1 && wait.revents == POLLIN);
        CHECK(read(wait.fd, &reply, sizeof reply) == sizeof reply);
        sum += reply;
        /* Natively an ignored signal interrupts nothing. */
        kill(getpid(), SIGWINCH);
    }
    return (void *)sum;
}

static void server(void) {
    static char buffer[100 << 10];
    int poller = epoll_create1(0), ends[CLIENTS][2];
    long sums[CLIENTS] = {0}, lengths[CLIENTS] = {0};
    pthread_t clients[CLIENTS];
    block(SIG_BLOCK, SIGWINCH);
    for (int i = 0; i < CLIENTS; i++) {
        CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends[i]) == 0);
        CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, ends[i][0], &(struct epoll_event){EPOLLIN, {.fd = i}}) == 0);
        clients[i] = start_thread(client, (void *)(long)ends[i][1]);
    }
    block(SIG_UNBLOCK, SIGWINCH);
    for (int served = 0; served < CLIENTS * ROUNDS;) {
        struct epoll_event event;
        CHECK(epoll_wait(poller, &event, 1, 60000) == 1);
        int i = event.data.fd, length = read(ends[i][0], buffer, sizeof buffer);
        CHECK(length > 0);
        for (int at = 0; at < length; at++)
            sums[i] += buffer[at];
        if ((lengths[i] += length) % REQUEST == 0) {
            CHECK(write(ends[i][0], &sums[i], sizeof(long)) == sizeof(long));
            SAY("served %d", ++served);
        }
    }
    for (int i = 0; i < CLIENTS; i++)
        SAY("client %d got %ld", i, (long)join_thread(clients[i]));
    SAY("%d cores", cores());
}

static volatile int turn;

static void *take_turns(void *side) {
    for (int lap = (long)side; lap < 200; lap += 2) {
        while (turn != lap)
            ;
        turn++;
    }
    return (void *)(long)cores();
}

static void end_the_trace(void) {
    /* The trap flag ends a recording. */
    handle(SIGTRAP, note, 0);
    __asm__ volatile("pushf; orl $0x100, (%%rsp); popf; pushf; andl $~0x100, (%%rsp); popf" ::: "memory");
}

static void parallel(void) {
    pthread_t other = start_thread(take_turns, (void *)1);
    end_the_trace();
    take_turns(0);
    SAY("%d turns, on %ld cores", turn, (long)join_thread(other));
}

static void interrupted(int signal, siginfo_t *info, void *context) {
    value = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] >> 36 == 0x551;
}

/* Its sites are rerouted before the trace ends, and used afterwards. */
static void busy(void) {
    struct epoll_event event;
    int poller = epoll_create1(0);
    long sum = getppid() + epoll_wait(poller, &event, 1, 0) + time(NULL);
    end_the_trace();
    for (int call = 0; call < 20000; call++)
        sum += getppid() + time(NULL);
    handle(SIGALRM, interrupted, 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100000}, NULL) == 0);
    FAILS_WITH(EINTR, epoll_wait(poller, &event, 1, -1));
    signal(SIGALRM, SIG_IGN);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL) == 0);
    SAY("in the recorder's code %d, then %d events", value, epoll_wait(poller, &event, 1, 100));
}

int main(int count, char **words) {
    const char *part = words[1];
    if (strcmp(part, "child") == 0) {
        run_trapped_instructions();
        return write(1, "the child", 9) == 9 ? 3 : 1;
    }
    if (strcmp(part, "files") == 0)
        files();
    else if (strcmp(part, "signals") == 0)
        signals();
    else if (strcmp(part, "forged") == 0)
        forged();
    else if (strcmp(part, "processes") == 0)
        processes(words[0]);
    else if (strcmp(part, "server") == 0)
        server();
    else if (strcmp(part, "busy") == 0)
        busy();
    else
        parallel();
    return 7;
}
