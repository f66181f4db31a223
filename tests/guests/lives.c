/* Unusual ways for a process to go on. */
#include "cases.h"
#include <sched.h>

static void *become_echo(void *word) { return (void *)(long)execlp("echo", "echo", word, NULL); }

static void *spin(void *unused) {
    for (volatile unsigned lap = 0;; lap++) {}
    return NULL;
}

static void exec_from_a_thread(void) {
    start_thread(spin, NULL);
    join_thread(start_thread(become_echo, "from a thread"));
}

static void *outlive(void *then) {
    static pthread_t leader;
    if (!then)
        return leader = pthread_self(), NULL;
    join_thread(leader);
    SAY("alone, with a child of status %d", status_of(IN_CHILD(_exit(2))));
    return *(char *)then ? become_echo(then) : NULL;
}

static void leader_exits_first(void) { outlive(NULL), start_thread(outlive, ""), pthread_exit(NULL); }

static void exec_without_leader(void) { outlive(NULL), start_thread(outlive, "heir"), pthread_exit(NULL); }

static void closes_everything(void) {
    pid_t child = IN_CHILD(for (int fd = 0; fd < 1100; fd++) close(fd);
                           CHECK(open("log", O_WRONLY | O_CREAT, 0600) == 0 && dup(0) == 1);
                           become_echo("not output"));
    CHECK(status_of(child) == 0);
    execlp("wc", "wc", "-c", "log", NULL);
}

static void namespaces(void) {
    SAY("unshared: %d", unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWNS));
    status_of(IN_CHILD(execlp("sh", "sh", "-c", "echo $(( $$ == 1 )) | cat", NULL)));
}

static void drops_privileges(void) {
    SAY("dropped: %d", setresgid(65533, 65533, 65533) | setresuid(65533, 65533, 65533));
    become_echo("as someone else");
}

int main(int argc, char **argv) {
    CASE(exec_from_a_thread);
    CASE(leader_exits_first);
    CASE(exec_without_leader);
    CASE(closes_everything);
    CASE(namespaces);
    CASE(drops_privileges);
}
