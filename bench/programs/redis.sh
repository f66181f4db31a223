exec redis-server --dir run --appendonly yes --io-threads 2 --io-threads-do-reads yes >&2
