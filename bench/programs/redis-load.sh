# Sends rounds of 400,000 INCRs until the file `stop` exists, checks their count, and ends the server.
trap 'redis-cli -s socket shutdown nosave' EXIT

until redis-cli -s socket ping; do sleep 0.05; done
echo ready
sent=0
until [ -e stop ]; do
    redis-benchmark -s socket -q -n 400000 incr counter >&2
    sent=$((sent + 400000))
done
counted=$(redis-cli -s socket get counter)
echo "$counted of $sent INCRs counted"
[ "$counted" = "$sent" ]
