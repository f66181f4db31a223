# The server is meant to die of SIGSEGV.
redis-server --dir run --crash-log-enabled no --loadmodule "$PWD/slow_module.so" >&2
test $? = 139
