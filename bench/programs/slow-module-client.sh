# Gives the module's pool some work, and then provokes its use-after-free.
until redis-cli ping > /dev/null 2>&1; do sleep 0.05; done
redis-cli -r 20 slow.square 1 >&2
printf 'slow.square 2000\nnote.set hello\n' | redis-cli
while redis-cli note.get >&2; do sleep 0.2; done
