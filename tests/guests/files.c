/* Files, directories and pipes, with the calls that fail. */
#include "guest.h"
#include <dirent.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum { LARGE = 8 << 20 };

int main(void) {
    char first[8] = "", second[32] = "";
    CHECK(mkdir("folder", 0700) == 0 && chdir("folder") == 0);
    int file = open("file", O_RDWR | O_CREAT, 0600);
    CHECK(writev(file, (struct iovec[]){{"hello, ", 7}, {"world\n", 6}}, 2) == 13);
    CHECK(preadv(file, (struct iovec[]){{first, 5}, {second, 31}}, 2, 0) == 13);
    SAY("%s|%s", first, second);
    CHECK(sendfile(STDOUT_FILENO, file, &(off_t){7}, 6) == 6);

    struct stat status;
    CHECK(symlink("file", "link") == 0 && stat("link", &status) == 0);
    SAY("size %ld, link of %zd", (long)status.st_size, readlink("link", first, sizeof first));
    struct dirent **entries;
    for (int i = 0, count = scandir(".", &entries, NULL, alphasort); i < count; i++)
        SAY("entry %s", entries[i]->d_name);

    char *large = malloc(LARGE);
    CHECK(pwrite(file, "!", 1, LARGE - 1) == 1 && pread(file, large, LARGE, 0) == LARGE);
    SAY("%.5s%c", large, large[LARGE - 1]);

    int ends[2], waiting;
    CHECK(pipe2(ends, O_NONBLOCK) == 0);
    FAILS_WITH(EAGAIN, read(ends[0], first, 1));
    CHECK(write(ends[1], "abc", 3) == 3 && ioctl(ends[0], FIONREAD, &waiting) == 0);
    CHECK(read(ends[0], large, LARGE) == 3);
    SAY("%d waited: %.5s", waiting, large);

    void *volatile nowhere = (void *)8;
    for (int lap = 0; lap < 3; lap++) {
        FAILS_WITH(EFAULT, pread(file, nowhere, 1, 0));
        FAILS_WITH(EFAULT, open(nowhere, O_RDONLY));
        FAILS_WITH(EBADF, read(-1, first, 1));
    }
    CHECK(write(dup(STDERR_FILENO), "through a copy\n", 15) == 15);
    CHECK(dup2(file, STDOUT_FILENO) == STDOUT_FILENO);
    SAY("this is no longer output");
}
