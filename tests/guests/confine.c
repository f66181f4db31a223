/* confine OPTION... -- COMMAND...: runs a command as a container or an older kernel would.
 *
 *   refuse=NUMBER,ERRNO,ARGUMENT,MASK,VALUE  fails that call where the masked argument is VALUE
 *   root=DIRECTORY   makes the command PID 1 of new namespaces, with no environment and no
 *                    capabilities, in a read-only root that has /proc and a writable /work
 *   no-fsgsbase      tells the command that the kernel forbids wrfsbase
 */
#include "guest.h"
#include <elf.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/statvfs.h>
#include <sys/user.h>

static struct sock_filter filter[BPF_MAXINSNS];
static unsigned short length;

static void refuse(unsigned number, unsigned error, unsigned argument, unsigned mask, unsigned value) {
    struct sock_filter rule[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16 + 8 * argument),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
    };
    memcpy(filter + length, rule, sizeof rule);
    length += sizeof rule / sizeof *rule;
}

static void put(const char *path, const char *format, int id) {
    int file = open(path, O_WRONLY);
    CHECK(dprintf(file, format, id) > 0 && close(file) == 0);
}

/* The parent stays outside, says who the child is, and passes on its status. */
static void enter(const char *root) {
    int user = geteuid(), group = getegid();
    CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC) == 0);
    put("/proc/self/setgroups", "deny", 0);
    put("/proc/self/uid_map", "0 %d 1", user);
    put("/proc/self/gid_map", "0 %d 1", group);
    pid_t child = fork();
    if (child != 0) {
        close(open("pid", O_CREAT | O_WRONLY, 0600));
        put("pid", "%d", child);
        _exit(status_of(child));
    }
    struct statvfs status;
    CHECK(mount(root, root, NULL, MS_BIND, NULL) == 0 && chdir(root) == 0);
    CHECK(mount("work", "work", NULL, MS_BIND, NULL) == 0);
    CHECK(mount("proc", "proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) == 0);
    CHECK(syscall(SYS_pivot_root, ".", ".") == 0 && umount2(".", MNT_DETACH) == 0);
    CHECK(chdir("/") == 0 && statvfs("/", &status) == 0);
    unsigned long locked = status.f_flag & (MS_NOSUID | MS_NODEV);
    CHECK(mount(NULL, "/", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | locked, NULL) == 0);

    for (int capability = 0; prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;)
        capability++;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    CHECK(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){}) == 0);
    clearenv();
}

/* The parent edits the auxiliary vector of the child's next program, and lets go of it. */
static void hide_fsgsbase(void) {
    pid_t child = fork();
    if (child == 0) {
        CHECK(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
        return;
    }
    struct user_regs_struct registers;
    CHECK(waitpid(child, NULL, 0) == child && ptrace(PTRACE_GETREGS, child, 0, &registers) == 0);
    long *at = (long *)registers.rsp + 1, key;
    for (int nulls = 0; nulls < 2; at++)
        nulls += ptrace(PTRACE_PEEKDATA, child, at, 0) == 0;
    for (; (key = ptrace(PTRACE_PEEKDATA, child, at, 0)) != AT_NULL; at += 2)
        if (key == AT_HWCAP2)
            CHECK(ptrace(PTRACE_POKEDATA, child, at + 1, 0) == 0);
    CHECK(ptrace(PTRACE_DETACH, child, 0, 0) == 0);
    _exit(status_of(child));
}

int main(int argc, char **argv) {
    for (argv++; strcmp(*argv, "--") != 0; argv++) {
        unsigned number, error, argument, mask, value;
        if (sscanf(*argv, "refuse=%u,%u,%u,%u,%u", &number, &error, &argument, &mask, &value) == 5)
            refuse(number, error, argument, mask, value);
        else if (strncmp(*argv, "root=", 5) == 0)
            enter(*argv + 5);
        else
            CHECK(strcmp(*argv, "no-fsgsbase") == 0), hide_fsgsbase();
    }
    filter[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, filter}) == 0);
    CHECK(execvp(argv[1], argv + 1) == 0);
}
