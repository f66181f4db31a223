/* Priority-inheriting mutexes, through libc and through the futex operations themselves. */
#include "cases.h"
#include <linux/futex.h>
#include <sched.h>
#include <sys/time.h>

static struct { pthread_mutex_t lock; volatile int count; } *all;
static volatile unsigned word, condition;

static void prepare(int robustness) {
    pthread_mutexattr_t kind;
    all = map(PAGE, SHARED, -1);
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED), pthread_mutexattr_setrobust(&kind, robustness);
    CHECK(!pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT) && !pthread_mutex_init(&all->lock, &kind));
}

static long futex(volatile unsigned *address, int operation, unsigned value, long fourth, volatile unsigned *other) {
    return syscall(SYS_futex, address, operation, value, fourth, other, value == 1 ? *address : 0);
}

static void await_waiters(volatile void *lock) {
    while (!(*(volatile unsigned *)lock & FUTEX_WAITERS))
        usleep(200);
}

static void *add(void *unused) {
    for (int round = 0; round < 40; round++) {
        CHECK(pthread_mutex_lock(&all->lock) == 0);
        int before = all->count;
        sched_yield();
        all->count = before + 1;
        CHECK(pthread_mutex_unlock(&all->lock) == 0);
    }
    return NULL;
}

static void on_tick(int signal, siginfo_t *info, void *context) {}

static void contended(void) {
    prepare(PTHREAD_MUTEX_STALLED);
    pid_t child = IN_CHILD(add(NULL));
    pthread_t threads[] = {start_thread(add, NULL), start_thread(add, NULL)};
    handle(SIGALRM, on_tick, SA_RESTART), ualarm(5000, 5000);
    add(NULL), join_thread(threads[0]), join_thread(threads[1]);
    CHECK(status_of(child) == 0 && all->count == 160);
}

static void *take_and_die(void *unused) {
    CHECK(pthread_mutex_lock(&all->lock) == 0);
    all->count = 1, await_waiters(&all->lock);
    return NULL;
}

static void owner_dies(void) {
    prepare(PTHREAD_MUTEX_ROBUST);
    for (int way = 0; way < 3; way++) {
        all->count = 0;
        if (way == 0)
            start_thread(take_and_die, NULL);
        else
            IN_CHILD(take_and_die(NULL); way == 1 ? raise(SIGKILL) : execlp("true", "true", NULL));
        while (!all->count)
            usleep(200);
        CHECK(pthread_mutex_lock(&all->lock) == EOWNERDEAD && pthread_mutex_consistent(&all->lock) == 0);
        CHECK(pthread_mutex_unlock(&all->lock) == 0);
    }
}

static void *give_up(void *unused) {
    struct timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    soon.tv_nsec += soon.tv_nsec < 990000000 ? 10000000 : 0;
    FAILS_WITH(ETIMEDOUT, futex(&word, FUTEX_LOCK_PI, 0, (long)&soon, NULL));
    FAILS_WITH(EAGAIN, futex(&word, FUTEX_TRYLOCK_PI, 0, 0, NULL));
    FAILS_WITH(EPERM, futex(&word, FUTEX_UNLOCK_PI, 0, 0, NULL));
    return NULL;
}

static void *take_both(void *unused) {
    CHECK(!futex(&condition, FUTEX_LOCK_PI, 0, 0, NULL) && !futex(&word, FUTEX_LOCK_PI, 0, 0, NULL));
    CHECK((word & FUTEX_TID_MASK) == gettid());
    return NULL;
}

static void errors(void) {
    CHECK(futex(&word, FUTEX_LOCK_PI, 0, 0, NULL) == 0 && word == gettid());
    FAILS_WITH(EDEADLK, futex(&word, FUTEX_LOCK_PI, 0, 0, NULL));
    join_thread(start_thread(give_up, NULL));
    word = gettid();
    pthread_t thread = start_thread(take_both, NULL);
    await_waiters(&word), usleep(5000);
    FAILS_WITH(EDEADLK, futex(&condition, FUTEX_LOCK_PI, 0, 0, NULL));
    CHECK(futex(&word, FUTEX_UNLOCK_PI, 0, 0, NULL) == 0 && word != 0);
    join_thread(thread);
}

static void *await_broadcast(void *unused) {
    CHECK(futex(&condition, FUTEX_WAIT_REQUEUE_PI, 0, 0, &word) == 0 && (word & FUTEX_TID_MASK) == gettid());
    CHECK(futex(&word, FUTEX_UNLOCK_PI, 0, 0, NULL) == 0);
    return NULL;
}

static void requeued(void) {
    pthread_t threads[] = {start_thread(await_broadcast, NULL), start_thread(await_broadcast, NULL)};
    for (long moved = 0, more; moved < 2; moved += more) {
        usleep(2000);
        CHECK((more = futex(&condition, FUTEX_CMP_REQUEUE_PI, 1, 9, &word)) >= 0);
    }
    join_thread(threads[0]), join_thread(threads[1]);
    CHECK(word == 0);
}

/* Run only by name. The trace ends while a thread waits. */
static void outliving(void) {
    prepare(PTHREAD_MUTEX_STALLED);
    CHECK(pthread_mutex_lock(&all->lock) == 0);
    pthread_t thread = start_thread(add, NULL);
    await_waiters(&all->lock);
    syscall(SYS_modify_ldt, 0, NULL, 0);
    CHECK(pthread_mutex_unlock(&all->lock) == 0);
    join_thread(thread);
    SAY("%d", all->count);
}

int main(int argc, char **argv) {
    CASE(contended);
    CASE(owner_dies);
    CASE(errors);
    CASE(requeued);
    if (argc > 1)
        CASE(outliving);
}
