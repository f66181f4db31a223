# Makes a cluster, serves it, and checks that pgbench's books balance.
PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH
export PGDATA="$PWD/run/cluster" PGHOST=127.0.0.1 PGDATABASE=postgres

initdb --no-sync --auth=trust --username=bench >&2
export PGUSER=bench
pg_ctl start --wait --timeout=300 -o "-k $PWD/run -c shared_buffers=16MB -c fsync=off" >&2
pgbench --initialize --quiet >&2
pgbench --client=4 --jobs=2 --transactions=100 >&2
psql -Atc 'set parallel_setup_cost = 0; set parallel_tuple_cost = 0' \
    -c 'select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts)
        from pgbench_history'
pg_ctl stop --wait --timeout=300 >&2
