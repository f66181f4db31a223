/* Recovers from each kind of fault, and then dies of one. */
#include "guest.h"
#include <setjmp.h>

static sigjmp_buf recovery;
static volatile char *page;

static void escape(int signal, siginfo_t *info, void *context) {
    SAY("signal %d, code %d, on the page: %d", signal, info->si_code, info->si_addr == page);
    siglongjmp(recovery, 1);
}

static void repair(int signal, siginfo_t *info, void *context) {
    CHECK(mprotect(info->si_addr, PAGE, PROT_READ | PROT_WRITE) == 0);
}

#define SURVIVE(signal, statement)                                                                 \
    handle(signal, escape, SA_ONSTACK);                                                            \
    if (!sigsetjmp(recovery, 1))                                                                   \
    statement

int main(void) {
    static char stack[1 << 16];
    CHECK(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL) == 0);
    volatile int zero = 0;
    SURVIVE(SIGFPE, zero = 7 / zero);
    SURVIVE(SIGILL, __asm__ volatile("ud2"));
    SURVIVE(SIGTRAP, __asm__ volatile("int3"));
    page = map(PAGE, MAP_SHARED, open("empty", O_RDWR | O_CREAT, 0600));
    SURVIVE(SIGBUS, *page = 1);
    page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    SURVIVE(SIGSEGV, *page = 1);

    handle(SIGSEGV, repair, SA_RESETHAND);
    *page = 2;
    SAY("repaired: %d", *page);
    munmap((void *)page, PAGE);
    return *page;
}
