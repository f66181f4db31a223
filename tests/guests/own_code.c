/* A program that treats its code as its own, and uses instructions without asking for them. */
#include "cases.h"
#include <cpuid.h>
#include <sched.h>

/* Each of these is `getppid`, on a page of its own. */
long whole(void), in_parts(void), by_pointer(void), features(void), ask_rdrand(void);
asm(".text; .balign 4096; .fill 300, 1, 0x90\n"
    "whole: mov $110, %eax; syscall; ret\n"
    ".balign 4096; .fill 300, 1, 0x90\n"
    "in_parts: xor %eax, %eax; xor %esi, %esi\n"
    "1: mov $110, %al; syscall; ret\n"
    "by_pointer: xor %eax, %eax; jmp *2f(%rip)\n"
    ".pushsection .data; 2: .quad 1b; .popsection\n"
    ".balign 4096; .fill 300, 1, 0x90\n"
    "features: .cfi_startproc; push %rbx; mov $1, %eax; .byte 0x66; cpuid; mov %ecx, %eax; pop %rbx; ret; .cfi_endproc\n"
    ".fill 64, 1, 0xcc\n"
    "ask_cpuid: cpuid; ret; .fill 64, 1, 0xcc\n"
    "ask_rdrand: rdrand %rax; jnc ask_rdrand; ret; .fill 64, 1, 0xcc\n"
    ".balign 4096");

static char *page_of(void *code) { return (char *)((uintptr_t)code & -PAGE); }

static void entered_midway(void) { CHECK(in_parts() == getppid() && by_pointer() == getppid()); }

static void entered_by_arithmetic(void) {
    static volatile long distance = 2;
    CHECK(in_parts() == getppid());
    long result = 0;
    asm volatile("sub $128, %%rsp; call *%1; add $128, %%rsp"
                 : "+a"(result) : "d"((char *)in_parts + distance) : "rcx", "rsi", "r11", "cc");
    CHECK(result == getppid());
}

static void overwritten_through_proc(void) {
    CHECK(whole() == getppid());
    CHECK(pwrite(open("/proc/self/mem", O_RDWR), &(char){SYS_getpid}, 1, (long)whole + 1) == 1);
    CHECK(whole() == getpid());
}

static void overwritten(void) {
    CHECK(whole() == getppid() && mprotect(page_of(whole), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    ((volatile char *)whole)[1] = SYS_getpid;
    CHECK(whole() == getpid());
}

static void moved_and_copied(void) {
    char *far = (char *)0x200000000, *copy = far + (1 << 30);
    long offset = (char *)whole - page_of(whole);
    CHECK(whole() == getppid());
    CHECK(mmap(copy, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, ANONYMOUS, -1, 0) == copy);
    memcpy(copy, page_of(whole), PAGE);
    CHECK(((long (*)(void))(copy + offset))() == getppid());
    CHECK(mremap(page_of(whole), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, far) == far);
    CHECK(((long (*)(void))(far + offset))() == getppid());
}

static void free_addresses_are_free(void) {
    extern char __ehdr_start[];
    char *below = (char *)((uintptr_t)__ehdr_start - 64 * PAGE);
    CHECK(whole() == getppid() && munmap(below, 64 * PAGE) == 0 && whole() == getppid());
    CHECK(mmap(below, 64 * PAGE, PROT_NONE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == below);
    CHECK(whole() == getppid());
}

static void dropped(void) {
    unsigned a, b, c, d;
    __cpuid(1, a, b, c, d);
    CHECK(features() == c && madvise(page_of(features), PAGE, MADV_DONTNEED) == 0 && features() == c);
}

static void with_no_unwind_entry(void) {
    unsigned a = 1, b, c, d;
    asm volatile("sub $128, %%rsp; call ask_cpuid; add $128, %%rsp" : "+a"(a), "=b"(b), "=c"(c), "=d"(d) : : "cc");
    CHECK(features() == c);
}

static void on_each_core(void) {
    cpu_set_t allowed, one;
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (unsigned core = 0, limit, word; core < 4; core++) {
        CPU_ZERO(&one);
        CPU_SET(core, &one);
        if (!CPU_ISSET(core, &allowed) || sched_setaffinity(0, sizeof one, &one))
            continue;
        asm volatile("lsl %1, %0" : "=r"(limit) : "r"(0x7b) : "cc");
        asm volatile(".byte 0x48; rdtscp" : "=c"(word) : : "rax", "rdx");
        CHECK((limit & 0xfff) == core && word == limit);
    }
}

static void *keep_selector(void *selector) {
    asm volatile("mov %k0, %%ds" : : "r"(selector));
    for (int round = 0; round < 20; round++) {
        uintptr_t found;
        usleep(100);
        asm volatile("mov %%ds, %k0" : "=r"(found));
        CHECK(found == (uintptr_t)selector);
    }
    return NULL;
}

static void selectors(void) {
    pthread_t thread = start_thread(keep_selector, NULL);
    keep_selector((void *)0x2b), join_thread(thread);
}

/* Run only by name. A CPU without the instruction kills it. */
static void randomness(void) {
    uint64_t wide, narrow = -1;
    asm volatile("1: rdrand %0; jnc 1b; 2: rdrand %w1; jnc 2b" : "=r"(wide), "+r"(narrow) : : "cc");
    CHECK(narrow >> 16 == -1UL >> 16);
    SAY("%lx %lx %lx", wide, narrow, ask_rdrand());
}

static volatile int *low_flag;

static void on_alarm(int signal, siginfo_t *info, void *context) { *low_flag = 1; }

/* Run only by name. The 32-bit code spins until the handler has run. */
static void far_call(void) {
    char *low = mmap(NULL, 16 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, ANONYMOUS | MAP_32BIT, -1, 0);
    uint32_t target[] = {(uintptr_t)low, 0x23};
    /* 1: cmpl $0, %ss:(%ecx); je 1b; lret.  Then, in 64 bits: lcall *(%rdi); ret. */
    memcpy(low, "\x36\x83\x39\x00\x74\xfa\xcb\xff\x1f\xc3", 10);
    low_flag = (int *)(low + PAGE);
    handle(SIGALRM, on_alarm, 0), ualarm(50000, 0);
    asm volatile("xchg %%rsp, %%rbx; call *%%rax; mov %%rbx, %%rsp"
                 : : "a"(low + 7), "b"(low + 16 * PAGE), "c"(low_flag), "D"(target) : "memory", "cc");
    SAY("back"), _exit(0);
}

int main(int argc, char **argv) {
    CASE(entered_midway);
    CASE(entered_by_arithmetic);
    CASE(overwritten);
    CASE(overwritten_through_proc);
    CASE(moved_and_copied);
    CASE(free_addresses_are_free);
    CASE(dropped);
    CASE(with_no_unwind_entry);
    CASE(on_each_core);
    CASE(selectors);
    if (argc > 1) {
        CASE(randomness);
        CASE(far_call);
    }
}
