# Loads the cluster in `run` until the file `stop` exists, checks that the books balance, and ends it.
export PGDATA="$PWD/run/cluster" PGHOST="$PWD/run" PGUSER=bench PGDATABASE=postgres
trap 'pg_ctl stop --wait --timeout=300 --mode=fast' EXIT

until pg_isready --quiet; do sleep 0.05; done
pgbench --initialize --quiet
echo ready
transactions=0
until [ -e stop ]; do
    pgbench --no-vacuum --client=3 --rate=200 --transactions=20 >&2
    transactions=$((transactions + 60))
done
books='select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history'
[ "$(psql -Atc "$books")" = "$transactions|t" ]
