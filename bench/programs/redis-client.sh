# Loads the server on port 6379 from outside the recording, and then ends it.
trap 'redis-cli shutdown nosave' EXIT
await() { until redis-cli info persistence 2>&1 | grep -q "^$1"; do sleep 0.05; done; }

await loading:0
redis-benchmark -q -c 20 -n 300 -t set,incr,lpush,sadd >&2
redis-cli bgsave
redis-benchmark -q -c 20 -n 800 -P 8 -t get,incr,lpop >&2
await rdb_bgsave_in_progress:0
redis-cli bgrewriteaof
await aof_rewrite_in_progress:0
redis-cli info persistence | grep -E '^(rdb_last_bgsave|aof_last_bgrewrite|aof_last_write)_status'
redis-cli info stats | grep -c '^io_threaded_writes_processed:[1-9]'
redis-cli get counter:__rand_int__
redis-check-rdb dump.rdb | grep -o 'RDB looks OK'
