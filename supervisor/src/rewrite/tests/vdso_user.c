/* Loads a rewritten vDSO as a library, with an rrpage that counts calls and declines them all. */
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>

int main(int argc, char **argv) {
    /* inc dword [ENTRY + 4096]; lea r11, [rcx - 2]; jmp r11 */
    static const char decline[] = "\xff\x05\xfa\x0f\0\0\x4c\x8d\x59\xfe\x41\xff\xe3";
    char *entry = mmap((void *)ENTRY, 8192, PROT_READ | PROT_WRITE | PROT_EXEC,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    memcpy(entry, decline, sizeof decline);
    void *vdso = dlopen(argv[1], RTLD_NOW);
    assert(vdso);
#define FUNCTION(name) ((long (*)(long, void *, void *))dlsym(vdso, "__vdso_" name))

    long before = time(NULL);
    struct timespec spec = {0};
    struct timeval value = {0};
    unsigned cpu = -1;
    assert(FUNCTION("time")(0, 0, 0) >= before);
    assert(FUNCTION("clock_gettime")(CLOCK_REALTIME, &spec, 0) == 0 && spec.tv_sec >= before);
    assert(FUNCTION("clock_getres")(CLOCK_REALTIME, &spec, 0) == 0 && spec.tv_sec == 0);
    assert(FUNCTION("gettimeofday")((long)&value, 0, 0) == 0 && value.tv_sec >= before);
    assert(FUNCTION("getcpu")((long)&cpu, 0, 0) == 0 && cpu != -1u);
    assert(!FUNCTION("getrandom") || FUNCTION("getrandom")(0, 0, 0) == -ENOSYS);
    printf("%d calls\n", *(int *)(entry + 4096));
}
