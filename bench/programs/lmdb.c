/* Processes add to one LMDB database, through write() and then through a writable mapping. */
#include <assert.h>
#include <lmdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WRITERS = 3, ROUNDS = 200 };

#define OK(call) assert((call) == 0)

static MDB_env *open_database(const char *path, unsigned flags) {
    MDB_env *env;
    OK(mdb_env_create(&env));
    OK(mdb_env_set_mapsize(env, 16 << 20));
    OK(mdb_env_open(env, path, flags | MDB_NOSUBDIR | MDB_NOSYNC, 0600));
    return env;
}

/* Appends an entry unless `writer` is negative. Returns how many there were before. */
static size_t transact(MDB_env *env, int writer) {
    MDB_txn *txn;
    MDB_dbi dbi;
    MDB_stat stat;
    OK(mdb_txn_begin(env, NULL, writer < 0 ? MDB_RDONLY : 0, &txn));
    OK(mdb_dbi_open(txn, NULL, 0, &dbi));
    OK(mdb_stat(txn, dbi, &stat));
    if (writer >= 0) {
        MDB_val key = {sizeof stat.ms_entries, &stat.ms_entries}, value = {sizeof writer, &writer};
        OK(mdb_put(txn, dbi, &key, &value, MDB_NOOVERWRITE));
    }
    OK(mdb_txn_commit(txn));
    return stat.ms_entries;
}

static void race(const char *path, unsigned flags) {
    for (int writer = 0; writer < WRITERS; writer++) {
        if (fork() != 0)
            continue;
        MDB_env *env = open_database(path, flags);
        size_t seen = 0;
        for (int round = 0; round < ROUNDS; round++) {
            seen += transact(env, writer) + transact(env, -1);
            usleep(100);
        }
        fprintf(stderr, "writer %d saw %zu\n", writer, seen);
        mdb_env_close(env);
        _exit(0);
    }
    for (int status; wait(&status) > 0;)
        OK(status);
    MDB_env *env = open_database(path, flags);
    printf("%zu entries\n", transact(env, -1));
    mdb_env_close(env);
}

int main(void) {
    race("run/written.db", 0);
    race("run/mapped.db", MDB_WRITEMAP);
}
