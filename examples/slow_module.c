/* A Redis module with a thread pool, and a use-after-free for docs/tutorial.md to find.
 *
 *   SLOW.SQUARE n   squares n on the pool, in n ms, but gives up after 500 ms
 *   NOTE.SET text   keeps a note
 *   NOTE.GET        returns it
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The part of Redis's module interface that this uses. */
typedef struct Context Context;
typedef struct String String;
typedef struct BlockedClient BlockedClient;
typedef int Command(Context *, String **argv, int argc);
static void (*SetModuleAttribs)(Context *, const char *name, int version, int api_version);
static int (*CreateCommand)(Context *, const char *name, Command *, const char *, int, int, int);
static const char *(*StringPtrLen)(String *, size_t *);
static int (*WrongArity)(Context *);
static int (*ReplyWithError)(Context *, const char *);
static int (*ReplyWithLongLong)(Context *, long long);
static int (*ReplyWithSimpleString)(Context *, const char *);
static BlockedClient *(*BlockClient)(Context *, Command *done, Command *late, void *, long long ms);
static int (*UnblockClient)(BlockedClient *, void *);
static BlockedClient *(*GetBlockedClientHandle)(Context *);

enum { WORKERS = 2, TIMEOUT_MS = 500 };

struct job {
    long result;
    BlockedClient *client;
    struct job *next;
    char workspace[1500];
};

struct order {
    struct job *job;
    BlockedClient *client;
    long number;
};

struct note {
    const char *text;
    char storage[1500];
};

static struct note *note;
/* The jobs whose clients wait. Only Redis's main thread uses the list. */
static struct job *jobs;
/* A pipe that carries orders to the workers. */
static int queue[2];

static void *work(void *unused) {
    for (struct order order; read(queue[0], &order, sizeof order) == sizeof order;) {
        usleep(order.number * 1000);
        order.job->result = order.number * order.number;
        UnblockClient(order.client, NULL);
    }
    return unused;
}

static struct job *take_job(Context *context) {
    struct job **link = &jobs;
    while ((*link)->client != GetBlockedClientHandle(context))
        link = &(*link)->next;
    struct job *job = *link;
    *link = job->next;
    return job;
}

static int on_done(Context *context, String **argv, int argc) {
    struct job *job = take_job(context);
    ReplyWithLongLong(context, job->result);
    free(job);
    return 0;
}

static int on_timeout(Context *context, String **argv, int argc) {
    free(take_job(context));
    return ReplyWithError(context, "ERR too slow");
}

static int slow_square(Context *context, String **argv, int argc) {
    if (argc != 2)
        return WrongArity(context);
    struct job *job = malloc(sizeof *job);
    job->client = BlockClient(context, on_done, on_timeout, NULL, TIMEOUT_MS);
    job->next = jobs;
    jobs = job;
    struct order order = {job, job->client, atol(StringPtrLen(argv[1], NULL))};
    return write(queue[1], &order, sizeof order) != sizeof order;
}

static int note_set(Context *context, String **argv, int argc) {
    if (argc != 2)
        return WrongArity(context);
    free(note);
    note = malloc(sizeof *note);
    snprintf(note->storage, sizeof note->storage, "%s", StringPtrLen(argv[1], NULL));
    note->text = note->storage;
    return ReplyWithSimpleString(context, "OK");
}

static int note_get(Context *context, String **argv, int argc) {
    if (!note || note->text[0] == '\0')
        return ReplyWithError(context, "ERR no note");
    return ReplyWithSimpleString(context, note->text);
}

int RedisModule_OnLoad(Context *context, String **argv, int argc) {
    int (*look_up)(const char *, void *) = *(void **)context;
#define IMPORT(name) look_up("RedisModule_" #name, &name)
    if (IMPORT(SetModuleAttribs) || IMPORT(CreateCommand) || IMPORT(StringPtrLen) ||
        IMPORT(WrongArity) || IMPORT(ReplyWithError) || IMPORT(ReplyWithLongLong) ||
        IMPORT(ReplyWithSimpleString) || IMPORT(BlockClient) || IMPORT(UnblockClient) ||
        IMPORT(GetBlockedClientHandle) || pipe(queue))
        return 1;
    SetModuleAttribs(context, "slow", 1, 1);
    pthread_t worker;
    for (int i = 0; i < WORKERS; i++)
        pthread_create(&worker, NULL, work, NULL);
    return CreateCommand(context, "slow.square", slow_square, "", 0, 0, 0) ||
           CreateCommand(context, "note.set", note_set, "", 0, 0, 0) ||
           CreateCommand(context, "note.get", note_get, "", 0, 0, 0);
}
