/* Runs cpuid from generated code on each core that it may use: in threads that are older than the
   code, in a younger one, in a child, and after an exec. */
#include "guest.h"
#include <cpuid.h>

struct answer {
    unsigned ebx, ecx;
};

static char *volatile code;
static int gate[2];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* No syscall comes between writing the code and running it, and other code lies there first. */
static struct answer ask(void) {
    /* push rbx; mov eax, 1; xchg ax, ax; mov eax, ebx; shl rcx, 32; or rax, rcx; pop rbx; ret */
    static const char frame[] = "\x53\xb8\x01\0\0\0\x66\x90\x89\xd8\x48\xc1\xe1\x20\x48\x09\xc8\x5b\xc3";
    struct answer (*run)(void) = memcpy(code, frame, sizeof frame);
    run();
    memcpy(code + 6, "\x0f\xa2", 2);
    return run();
}

static void *visit_cores(void *who) {
    cpu_set_t allowed, one;
    pthread_mutex_lock(&lock);
    struct answer first = ask();
    SAY("%s: rdrand %d", (char *)who, (first.ecx & bit_RDRND) != 0);
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    for (int core = 0; core < CPU_SETSIZE; core++) {
        CPU_ZERO(&one);
        CPU_SET(core, &one);
        if (CPU_ISSET(core, &allowed) && sched_setaffinity(0, sizeof one, &one) == 0)
            SAY("core %d: %x", core, ask().ebx);
    }
    CHECK(sched_setaffinity(0, sizeof allowed, &allowed) == 0);
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void *read_first(void *who) {
    char byte = 0;
    /* Only a site's later calls take the fast path. */
    while (byte != '!')
        CHECK(read(gate[0], &byte, 1) == 1);
    return visit_cores(who);
}

static void *spin_first(void *who) {
    while (!code) {}
    return visit_cores(who);
}

int main(int count, char **arguments) {
    CHECK(pipe(gate) == 0 && write(gate[1], "..", 2) == 2);
    pthread_t reader = start_thread(read_first, "reader");
    pthread_t spinner = start_thread(spin_first, "spinner");
    usleep(20000);
    code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(code != MAP_FAILED);
    join_thread(spinner);
    CHECK(write(gate[1], "!", 1) == 1);
    join_thread(reader);
    join_thread(start_thread(visit_cores, "newcomer"));
    pid_t child = fork();
    if (child != 0)
        CHECK(status_of(child) == 0);
    visit_cores(child == 0 ? "child" : "main");
    if (child != 0 && count == 1)
        CHECK(execl(arguments[0], arguments[0], "again", NULL) == 0);
}
