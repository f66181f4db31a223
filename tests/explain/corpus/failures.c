/* Failures whose cause lies far from the symptom. The argument names one. Functions whose names start
 * with `innocent` touch the same data, and have no part in the failure. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa))

struct buffer { long length; };
struct conn { long id; struct buffer *buffer; long served; int (*handler)(void); int shares; char name[100]; };

static struct buffer spare = {1};
static struct conn global;
static volatile long sink;

APART static int greet(void) { return 1; }
APART static void innocent_open(struct conn *conn) { conn->buffer = &spare; conn->handler = greet; conn->shares = 4; }
APART static void innocent_count(struct conn *conn) { conn->id++; conn->served++; }
APART static void innocent_peek(struct conn *conn) { sink = (long)conn->buffer + conn->shares; }
APART static void innocent_churn(void) {
    for (int i = 0; i < 50; i++) {
        void *volatile block = malloc(2000 + i);
        free(block);
    }
    getppid();
}
APART static void innocent_work(struct conn *conn) { innocent_count(conn); innocent_peek(conn); innocent_churn(); }

APART static struct conn *new_conn(void) { struct conn *conn = malloc(sizeof *conn); innocent_open(conn); return conn; }
APART static void *reset_conn(void *conn) { ((struct conn *)conn)->buffer = NULL; return conn; }
APART static void clone_conn(struct conn *to, struct conn *from, size_t size) { memcpy(to, from, size); }
APART static void send_reply(struct conn *conn) { sink = conn->buffer->length; }

static void in_thread(void *(*work)(void *), void *argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, argument);
    pthread_join(thread, NULL);
}

static void null_across_threads(void) {
    struct conn *first = new_conn(), *second = new_conn();
    in_thread(reset_conn, first);
    innocent_work(first);
    clone_conn(second, first, sizeof *first);
    innocent_open(first);
    innocent_work(second);
    send_reply(second);
}

APART static void wipe_table(void *table, size_t size) { memset(table, 0, size); }
static void large_copies(void) {
    enum { COUNT = 600 };
    static struct conn table[COUNT], copy[COUNT];
    innocent_open(&table[300]);
    wipe_table(table, sizeof table);
    clone_conn(copy, table, sizeof table);
    innocent_work(&copy[300]);
    send_reply(&copy[300]);
}

APART static long innocent_step(long lap) { innocent_count(&global); return lap + sink; }
APART static void serve_long(struct conn *conn) {
    struct buffer *buffer = conn->buffer;
    for (long lap = 0; lap < 2000000; lap++)
        sink = innocent_step(lap);
    sink = buffer->length;
}
static void long_in_a_register(void) { reset_conn(&global); serve_long(&global); }

APART static void release_share(struct conn *conn) { conn->shares -= 4; }
APART static void split_load(struct conn *conn) { sink = sink / conn->shares; }
static void zero_divisor(void) {
    global.shares = 4;
    release_share(&global);
    innocent_work(&global);
    split_load(&global);
}

APART static void poison_handler(struct conn *conn) { conn->handler = (int (*)(void))0xdead0; }
APART static void dispatch(struct conn *conn) { sink = conn->handler(); }
static void wild_call(void) { innocent_open(&global); poison_handler(&global); innocent_work(&global); dispatch(&global); }

APART static void fill_name(char *name, size_t size) { while (size--) *(volatile char *)name++ = 'A'; }
APART static void read_request(size_t size) { char name[16]; fill_name(name, size); innocent_work(&global); }
static void smashed_return(void) { read_request(64); sink = 0; }

APART static void load_config(struct conn *conn) { sink = read(open("config.bin", O_RDONLY), &conn->buffer, 8); }
static void from_a_file(void) {
    FILE *file = fopen("config.bin", "w");
    fputs("garbage!", file);
    fclose(file);
    innocent_open(&global);
    load_config(&global);
    innocent_work(&global);
    send_reply(&global);
}

static void in_child(void *(*work)(void *), void *argument) {
    if (fork() == 0) { work(argument); _exit(0); }
    wait(NULL);
}
static void across_shared_memory(void) {
    struct conn *conn = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    innocent_open(conn);
    in_child(reset_conn, conn);
    innocent_work(conn);
    send_reply(conn);
}

APART static void *serve_child(void *conn) { innocent_work(conn); send_reply(conn); return NULL; }
static void across_fork(void) { innocent_open(&global); reset_conn(&global); in_child(serve_child, &global); }

static int channel[2];
APART static void *post_conn(void *conn) {
    sink = write(channel[1], conn, sizeof global);
    sink = write(channel[1], reset_conn(conn), sizeof global);
    return NULL;
}
static void across_a_pipe(void) {
    innocent_open(&global);
    sink = pipe(channel);
    in_child(post_conn, &global);
    for (int i = 0; i < 2; i++) { sink = read(channel[0], &global, sizeof global); send_reply(&global); }
}

APART static void close_conn(struct conn *conn) { free(conn); }
APART static long *new_counters(void) { return malloc(sizeof global); }
APART static void set_counters(long *counters) { counters[1] = 77; }
static void read_after_free(void) {
    struct conn *conn = new_conn();
    close_conn(conn);
    set_counters(new_counters());
    innocent_churn();
    send_reply(conn);
}

APART static void drop_counters(long *counters) { free(counters); }
static void write_after_free(void) {
    long *counters = new_counters();
    drop_counters(counters);
    struct conn *conn = new_conn();
    set_counters(counters);
    innocent_work(conn);
    send_reply(conn);
}

APART static void shut_down(struct conn *conn) { free(conn); }
static void double_free(void) { struct conn *kept = new_conn(), *conn = new_conn(); close_conn(conn); innocent_work(kept); shut_down(conn); }

APART static struct conn *aligned_conn(void) { void *conn = NULL; sink = posix_memalign(&conn, 16, sizeof global); return conn; }
static void aligned_double_free(void) { struct conn *kept = new_conn(), *conn = aligned_conn(); close_conn(conn); innocent_work(kept); shut_down(conn); }

APART static void copy_label(char *to, size_t size) { memset(to, 'x', size); }
static void heap_overflow(void) {
    char *label = (char *)new_counters();
    struct conn *conn = new_conn();
    copy_label(label, (char *)&conn->served - label);
    innocent_peek(conn);
    send_reply(conn);
}

APART static struct conn *bare_conn(void) { return malloc(sizeof(struct conn)); }
APART static void stamp_counters(long *counters) { counters[3] = 77; }
static void never_initialized(void) {
    long *counters = new_counters();
    stamp_counters(counters);
    drop_counters(counters);
    struct conn *conn = bare_conn();
    innocent_count(conn);
    dispatch(conn);
}

APART static void check_conn(struct conn *conn) { assert(conn->buffer != NULL); }
static void failed_assertion(void) { innocent_open(&global); reset_conn(&global); innocent_work(&global); check_conn(&global); }

static void report_crash(int signal) { fputs("<b>crashed</b> \033[31m\n", stderr); abort(); }
static void handled_fault(void) { signal(SIGSEGV, report_crash); reset_conn(&global); innocent_work(&global); send_reply(&global); }

static void never_written(void) { innocent_work(&global); send_reply(&global); }

APART static long recurse(long depth) { volatile char room[4000]; room[0] = 1; return depth < 0 ? 0 : recurse(depth + 1) + room[0]; }
static void endless_recursion(void) { sink = recurse(0); }

APART static void give_up(void) { fputs("no luck\n", stderr); exit(3); }
static void failing_exit(void) { give_up(); }

static pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER, journal = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold;
static volatile int is_ready;
APART static void innocent_audit(void) { pthread_mutex_lock(&accounts); pthread_mutex_unlock(&accounts); }
APART static void take_accounts(void) { pthread_mutex_lock(&accounts); }
APART static void take_journal(void) { pthread_mutex_lock(&journal); }
APART static void *transfer(void *unused) { take_accounts(); pthread_barrier_wait(&both_hold); take_journal(); return unused; }
APART static void *replay_log(void *unused) { take_journal(); pthread_barrier_wait(&both_hold); take_accounts(); return unused; }
static void deadlock(void) {
    pthread_t other;
    innocent_audit();
    pthread_barrier_init(&both_hold, NULL, 2);
    pthread_create(&other, NULL, transfer, NULL);
    in_thread(replay_log, NULL);
}

static pthread_rwlock_t index_lock = PTHREAD_RWLOCK_INITIALIZER;
APART static void take_index(void) { pthread_rwlock_rdlock(&index_lock); }
APART static void *innocent_lookup(void *unused) { pthread_rwlock_rdlock(&index_lock); pthread_rwlock_unlock(&index_lock); return unused; }
APART static void *rebuild_index(void *unused) { pthread_rwlock_wrlock(&index_lock); return unused; }
static void reader_holds(void) { take_index(); in_thread(innocent_lookup, NULL); in_thread(rebuild_index, NULL); }
APART static void *read_index(void *unused) { take_index(); return unused; }
static void writer_holds(void) { innocent_lookup(NULL); rebuild_index(NULL); in_thread(read_index, NULL); }

APART static void await_ready(void) { while (!is_ready) {} }
static void spin(void) { await_ready(); }

#define CASE(name) if (strcmp(argv[1], #name) == 0) name()
int main(int argc, char **argv) {
    CASE(null_across_threads); CASE(large_copies); CASE(long_in_a_register); CASE(zero_divisor);
    CASE(wild_call); CASE(smashed_return); CASE(from_a_file); CASE(across_shared_memory);
    CASE(across_fork); CASE(across_a_pipe); CASE(read_after_free); CASE(write_after_free);
    CASE(double_free); CASE(heap_overflow); CASE(never_initialized); CASE(failed_assertion);
    CASE(handled_fault); CASE(never_written); CASE(endless_recursion); CASE(failing_exit);
    CASE(deadlock); CASE(spin); CASE(aligned_double_free); CASE(reader_holds); CASE(writer_holds);
    return 0;
}
