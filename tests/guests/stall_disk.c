/* stall_disk PID [MILLISECONDS]: holds the next write of the recorder of process PID, as a stalled disk
   would, for that long or until it is killed. It exits with 77 if it may not. */
#include "guest.h"
#include <glob.h>
#include <sys/ptrace.h>
#include <sys/user.h>

static _Bool find_line(const char *path, const char *start, char *line, int size) {
    FILE *file = fopen(path, "r");
    _Bool found = 0;
    while (file && !found && fgets(line, size, file))
        found = strncmp(line, start, strlen(start)) == 0;
    if (file)
        fclose(file);
    return found;
}

static pid_t find_writer(const char *pid) {
    char path[64], line[256];
    snprintf(path, sizeof path, "/proc/%s/status", pid);
    CHECK(find_line(path, "TracerPid:", line, sizeof line));
    snprintf(path, sizeof path, "/proc/%d/task/*/comm", atoi(strchr(line, ':') + 1));
    glob_t threads = {0};
    pid_t writer = 0;
    glob(path, 0, NULL, &threads);
    for (size_t i = 0; i < threads.gl_pathc; i++)
        if (find_line(threads.gl_pathv[i], "trace-writer", line, sizeof line))
            CHECK(sscanf(threads.gl_pathv[i], "/proc/%*d/task/%d", &writer) == 1);
    globfree(&threads);
    return writer;
}

int main(int argc, char **argv) {
    pid_t writer;
    while (!(writer = find_writer(argv[1])))
        usleep(5000);
    if (ptrace(PTRACE_SEIZE, writer, 0, PTRACE_O_TRACESYSGOOD) != 0) {
        SAY("seized nothing");
        return 77;
    }
    CHECK(ptrace(PTRACE_INTERRUPT, writer, 0, 0) == 0);
    SAY("seized the writer");
    for (;;) {
        struct user_regs_struct registers;
        CHECK(waitpid(writer, NULL, __WALL) == writer);
        CHECK(ptrace(PTRACE_GETREGS, writer, 0, &registers) == 0);
        if (registers.orig_rax == SYS_pwrite64)
            break;
        CHECK(ptrace(PTRACE_SYSCALL, writer, 0, 0) == 0);
    }
    return argc > 2 ? usleep(atoi(argv[2]) * 1000) : pause();
}
