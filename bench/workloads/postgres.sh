# `prepare` makes a cluster, `postgres` serves it on a socket here, and `load` loads and stops it.
set -e
if [ "$(id -u)" = 0 ]; then
    chown 65534 .
    exec setpriv --reuid 65534 --regid 65534 --clear-groups sh "$0" "$@"
fi
PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH
export PGDATA=cluster PGHOST="$PWD" PGDATABASE=postgres PGUSER=bench

case $1 in
prepare)
    initdb --no-sync --auth=trust --username=bench
    printf '%s\n' "listen_addresses = ''" "unix_socket_directories = '$PWD'" 'fsync = off' >> cluster/postgresql.conf
    pg_ctl start --wait
    pgbench --initialize --quiet --scale=4
    pg_ctl stop --wait
    mv cluster pristine
    ;;
postgres)
    exec postgres
    ;;
load)
    until pg_isready --quiet; do sleep 0.01; done
    pgbench --client=4 --transactions=1500
    pg_ctl stop --no-wait
    ;;
esac
