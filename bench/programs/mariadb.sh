#!/bin/sh
# Serves a new database through InnoDB's asynchronous I/O, which the argument names: aio or io_uring.
PATH=$PATH:/usr/sbin
mkdir run/data run/data/bank
exec mariadbd --no-defaults --datadir="$PWD/run/data" --socket="$PWD/run/socket" --skip-networking \
    --user="$(id -un)" --skip-grant-tables --log-error="$PWD/run/log" --innodb-use-native-aio=1 --innodb-linux-aio="$1" \
    --innodb-buffer-pool-size=6M --innodb-log-file-size=8M
