# Three processes write to one database while each has it mapped.
sql() { sqlite3 -bail -cmd '.timeout 60000' -cmd 'pragma mmap_size = 100000000' "$@"; }
transactions() {
    for _ in $(seq 25); do
        echo "insert into t select $1, randomblob(300) from generate_series(1, 40);"
        echo 'select count(*), hex(max(substr(noise, 1, 4))) from t;'
    done
}

for journal in wal delete; do
    sql run/$journal.db "pragma journal_mode = $journal; create table t(writer, noise)"
    for writer in 1 2 3; do transactions $writer | sql run/$journal.db >&2 & done
    wait
    sql run/$journal.db 'vacuum; pragma integrity_check; select count(*), sum(writer) from t'
done
