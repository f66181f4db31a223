# Gives the module's pool some work, and then provokes its use-after-free.
until redis-cli ping > /dev/null 2>&1; do sleep 0.05; done
redis-benchmark -q -c 4 -n 200 slow.square 0 >&2
printf 'slow.square 1000\nnote.set hello\nnote.get\n' | redis-cli
sleep 2
redis-cli note.get 2>&1 || true
