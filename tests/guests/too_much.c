/* What the recorder cannot follow. The program is to run on as it does natively. */
#include "cases.h"
#include <sys/stat.h>

static void *chat(void *unused) {
    for (int lap = 0; lap < 20; lap++)
        CHECK(getppid() > 0);
    return NULL;
}

static void many_processes(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    chat(NULL);
    for (int count = 0; count < 80; count++)
        IN_CHILD(close(ends[1]); CHECK(read(ends[0], &count, 1) == 0); start_thread(chat, NULL);
                 chat(NULL); _exit(execlp("true", "true", NULL)));
    close(ends[1]);
    int succeeded = 0;
    for (int status; wait(&status) > 0;)
        succeeded += status == 0;
    SAY("%d succeeded", succeeded);
}

static void unreadable_file(void) {
    unlink("file");
    int file = open("file", O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(file, PAGE) == 0);
    volatile char *byte = map(PAGE, MAP_SHARED, file);
    CHECK(fchmod(file, 0) == 0 && write(file, "x", 1) == 1);
    SAY("%c", *byte);
}

static void unreadable_program(void) {
    CHECK(system("rm -f hidden; cp /bin/echo hidden; chmod 111 hidden; ./hidden ran") == 0);
}

static volatile int steps;
static void count_step(int signal, siginfo_t *info, void *context) { steps++; }

static void trap_flag(void) {
    chat(NULL);
    handle(SIGTRAP, count_step, 0);
    __asm__ volatile("pushf; orw $0x100, (%rsp); popf");
    getppid();
    __asm__ volatile("pushf; andw $~0x100, (%rsp); popf");
    CHECK(steps > 0);
}

int main(int argc, char **argv) {
    SAY("begun");
    CASE(many_processes);
    CASE(unreadable_file);
    CASE(unreadable_program);
    CASE(trap_flag);
}
