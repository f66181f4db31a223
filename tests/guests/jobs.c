/* Job control, and death at any moment. The argument names the case. */
#include "guest.h"
#include <termios.h>

static volatile long *shared;

static void *spin(void *unused) {
    for (;;)
        shared[0]++;
}

static void *call(void *unused) {
    for (;; shared[1]++)
        free(realpath("/", NULL));
}

static void *churn(void *unused) {
    for (;; shared[2]++) {
        join_thread(start_thread((void *)getppid, NULL));
        pid_t child = fork();
        if (child == 0)
            _exit(0);
        status_of(child);
    }
}

static void *doze(void *unused) {
    for (;; shared[3]++)
        usleep(200);
}

static void *(*const BODIES[])(void *) = {spin, call, churn, doze};

/* A child that runs each body whose bit is set, in a thread of its own. */
static pid_t start_child(int bodies) {
    pid_t child = fork();
    if (child != 0)
        return child;
    int own = __builtin_ctz(bodies);
    for (int body = own + 1; body < 4; body++)
        if (bodies >> body & 1)
            start_thread(BODIES[body], NULL);
    BODIES[own](NULL);
    abort();
}

static long total(void) { return shared[0] + shared[1] + shared[2] + shared[3]; }

static void await_progress(void) {
    for (long before = total(); total() == before;)
        usleep(100);
}

static void stop_and_continue(void) {
    for (int bodies = 1, status; bodies < 16; bodies += 2 + (bodies == 1 ? -1 : 1)) {
        pid_t child = start_child(bodies);
        for (int lap = 0; lap < 2; lap++) {
            await_progress();
            CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
            long frozen = total();
            usleep(3000);
            CHECK(total() == frozen);
            CHECK(kill(child, SIGCONT) == 0 && waitpid(child, &status, WCONTINUED) == child && WIFCONTINUED(status));
        }
        CHECK(kill(child, SIGTERM) == 0);
        SAY("%d ended with %d", bodies, status_of(child));
    }
}

static void killed(void) {
    for (int lap = 0; lap < 45; lap++) {
        pid_t child = start_child(lap % 15 + 1);
        if (lap >= 15)
            await_progress();
        usleep(lap * 137 % 1500);
        CHECK(kill(child, SIGKILL) == 0 && status_of(child) == 128 + SIGKILL);
        SAY("%ld", total());
    }
}

static void background_terminal(void) {
    int master = posix_openpt(O_RDWR | O_NOCTTY), status;
    CHECK(master >= 0 && grantpt(master) == 0 && unlockpt(master) == 0);
    pid_t leader = fork();
    if (leader == 0) {
        struct termios settings;
        CHECK(setsid() > 0);
        int terminal = open(ptsname(master), O_RDWR);
        CHECK(tcgetattr(terminal, &settings) == 0);
        pid_t job = fork();
        if (job == 0) {
            setpgid(0, 0);
            signal(SIGTTOU, SIG_DFL);
            _exit(tcsetattr(terminal, TCSANOW, &settings));
        }
        CHECK(waitpid(job, &status, WUNTRACED) == job && WIFSTOPPED(status));
        SAY("stopped by %s", strsignal(WSTOPSIG(status)));
        CHECK(tcsetpgrp(terminal, job) == 0 && kill(job, SIGCONT) == 0);
        SAY("in the foreground: %d", status_of(job));
        _exit(0);
    }
    CHECK(status_of(leader) == 0);
}

static volatile int interrupts, terminations;

static void count(int signal, siginfo_t *info, void *context) {
    signal == SIGINT ? interrupts++ : terminations++;
}

static void signalled_from_outside(void) {
    handle(SIGINT, count, 0);
    handle(SIGTERM, count, 0);
    SAY("ready");
    while (!interrupts)
        usleep(1000);
    SAY("interrupted");
    while (!terminations)
        usleep(1000);
    usleep(200000);
    /* The next one comes as soon as the counts are out. */
    signal(SIGTERM, SIG_DFL);
    SAY("%d SIGINT, %d SIGTERM", interrupts, terminations);
    spin(NULL);
}

int main(int count, char **arguments) {
    shared = map(PAGE, MAP_SHARED | MAP_ANONYMOUS, -1);
#define CASE(name) if (strcmp(arguments[1], #name) == 0) return name(), 0
    CASE(stop_and_continue);
    CASE(killed);
    CASE(background_terminal);
    CASE(signalled_from_outside);
    return 98;
}
