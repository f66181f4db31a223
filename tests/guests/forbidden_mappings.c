/* Tampers with the recorder's own memory, and maps a TCP socket. Recording must go on. */
#include "guest.h"
#include <sys/socket.h>

int main(void) {
    char *const reserved = (char *)0x551000000000, *const arena = reserved + (2L << 30);
    const int fixed = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    for (int lap = 0; lap < 2; lap++) {
        CHECK(mmap(reserved - PAGE, PAGE, PROT_READ, fixed, -1, 0) == reserved - PAGE);
        CHECK(munmap(reserved - PAGE, 3 * PAGE) == 0);
        FAILS_WITH(ENOMEM, mprotect(reserved - PAGE, PAGE, PROT_READ));
        CHECK(munmap(arena, PAGE) == 0);
        FAILS_WITH(ENOMEM, mprotect(arena, PAGE, PROT_NONE));
        FAILS_WITH(ENOMEM, madvise(reserved, PAGE, MADV_DONTNEED));
        FAILS_WITH(EFAULT, mremap(arena, PAGE, 2 * PAGE, MREMAP_MAYMOVE));
        FAILS_WITH(ENOMEM, mmap(arena, PAGE, PROT_READ, fixed, -1, 0));
    }
    FAILS_WITH(ENODEV, mmap(NULL, PAGE, PROT_READ, MAP_SHARED, socket(AF_INET, SOCK_STREAM, 0), 0));
    SAY("still recorded");
}
