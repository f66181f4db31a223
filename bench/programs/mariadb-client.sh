#!/bin/sh
# Fills a table that is larger than the buffer pool, changes it from three connections, and ends the server.
sql() { mariadb --no-defaults --socket=run/socket --batch --skip-column-names bank -e "$1"; }
trap 'sql shutdown' EXIT
until sql 'select 1' > /dev/null 2>&1; do sleep 0.05; done

sql "create table accounts (id int primary key, balance int, note char(255)) engine=innodb;
    insert into accounts select seq, 100, repeat(md5(seq), 7) from seq_1_to_24000"
for third in 0 1 2; do
    sql "update accounts set balance = balance + id % 7 where id between 1 + 8000 * $third and 8000 * ($third + 1)" &
done
wait
sql 'select count(*), sum(balance), sum(crc32(note)) from accounts; check table accounts;
    select @@innodb_use_native_aio, @@innodb_linux_aio'
