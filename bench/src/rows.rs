//! What is measured. To add a row, add it here.

pub struct Row {
    pub name: &'static str,
    /// A shell script that runs once, in the row's empty directory. `$WORKLOADS` and `$GUESTS` are
    /// `bench/workloads` and `tests/guests`.
    pub setup: &'static str,
    /// A shell script that runs before each run of the command.
    pub reset: &'static str,
    pub command: &'static [&'static str],
    /// Whether the baseline is a native run on one core, since recorded threads take turns.
    pub pinned: bool,
    /// A shell script that loads the command from outside the recording, and then ends it.
    pub client: &'static str,
    /// Whether it needs a network namespace to keep it from reaching out.
    pub offline: bool,
}

const fn row(name: &'static str, command: &'static [&'static str]) -> Row {
    Row { name, setup: "", reset: "", command, pinned: false, client: "", offline: false }
}

impl Row {
    const fn setup(self, setup: &'static str) -> Self {
        Self { setup, ..self }
    }

    const fn reset(self, reset: &'static str) -> Self {
        Self { reset, ..self }
    }

    const fn client(self, client: &'static str) -> Self {
        Self { client, ..self }
    }

    const fn offline(self) -> Self {
        Self { offline: true, ..self }
    }

    const fn pinned(self) -> Self {
        Self { pinned: true, ..self }
    }
}

/// The rows that the geometric mean is taken over: real programs that run for more than a moment.
pub const REAL_PROGRAMS: &[&str] = &[
    "pipeline", "busybox", "perl", "python", "git", "gzip", "cp", "sqlite", "make", "node",
    "redis", "postgres", "firefox",
];

const RANDOM_READS: &str = "cp $WORKLOADS/reads.fio .; head -c 256M /dev/urandom > data; sync data";

pub const ROWS: &[Row] = &[
    row("true", &["/bin/true"]),
    row("date", &["date", "+%N"]),
    row("pipeline", &["sh", "-ec", "seq 500000 | sort -r | grep 7 | gzip | gunzip | sha256sum"]),
    row("busybox", &["busybox", "awk", "{ n[$1]++ } END { print length(n) }", "text"])
        .setup("perl $WORKLOADS/text.pl 10000000 > text"),
    row("perl", &["perl", "-ne", "$n{$_}++ for split; END { print scalar keys %n }", "text"])
        .setup("perl $WORKLOADS/text.pl 10000000 > text"),
    row("python", &["python3", "asyncio_threads.py"]).setup("cp $GUESTS/asyncio_threads.py ."),
    row("git", &["sh", "-ec", "cd tree; git add .; git commit -qm headers; git gc -q"])
        .setup(
            "cp -r /usr/include/linux tree
            git config --global user.name Bench; git config --global user.email b@example.org",
        )
        .reset("rm -rf tree/.git; git init -q tree"),
    row("gzip", &["gzip", "-k", "text"])
        .setup("perl $WORKLOADS/text.pl 20000000 > text")
        .reset("rm -f text.gz"),
    row("cp", &["sh", "-ec", "cp -a headers copy; rm -r copy"]).setup("cp -r /usr/include headers"),
    row("sqlite", &["sqlite3", "-bail", "data.db", ".read rows.sql"])
        .setup("cp $WORKLOADS/rows.sql .")
        .reset("rm -f data.db*"),
    row("make", &["make", "-s", "-j2"])
        .setup("cp $WORKLOADS/Makefile .; for n in $(seq 24); do cp $WORKLOADS/unit.c $n.c; done")
        .reset("rm -f *.o"),
    row("node", &["node", "trees.js"]).setup("cp $WORKLOADS/trees.js .").pinned(),
    row(
        "redis",
        &[
            "redis-server",
            "--port",
            "0",
            "--unixsocket",
            "socket",
            "--save",
            "",
            "--logfile",
            "log",
        ],
    )
    .client(
        "until redis-cli -s socket ping; do sleep 0.01; done
            redis-benchmark -s socket -q -n 100000 -t set,get; redis-cli -s socket shutdown",
    ),
    row("postgres", &["sh", "postgres.sh", "postgres"])
        .setup("cp $WORKLOADS/postgres.sh .; sh postgres.sh prepare")
        .reset("rm -rf cluster; cp -a pristine cluster")
        .client("sh postgres.sh load")
        .pinned(),
    row("firefox", &["sh", "-e", "firefox.sh"])
        .setup("cp $WORKLOADS/../programs/firefox.sh $WORKLOADS/../programs/page.html .")
        .reset("rm -rf run; mkdir run")
        .offline()
        .pinned(),
    row("go", &["./collector", "256"])
        .setup("go build -o collector $WORKLOADS/collector.go")
        .pinned(),
    row("jvm", &["java", "-Xmx256m", "-XX:+UseG1GC", "Collector"])
        .setup("javac -d . $WORKLOADS/Collector.java")
        .pinned(),
    row("openmp", &["./stencil"]).setup("cc -O2 -fopenmp $WORKLOADS/stencil.c -o stencil").pinned(),
    row("spin-barrier", &["./barrier", "5000", "pause"])
        .setup("cc -O2 -pthread $GUESTS/barrier.c -o barrier"),
    row("time-stamps", &["./time_stamps", "100000"])
        .setup("cc -O2 -pthread $GUESTS/time_stamps.c -o time_stamps"),
    row("random-reads", &["fio", "--ioengine=io_uring", "reads.fio"]).setup(RANDOM_READS),
    row("random-reads-aio", &["fio", "--ioengine=libaio", "reads.fio"]).setup(RANDOM_READS),
    row("preemptions", &["./interrupted", "threads"])
        .setup("cc -O2 -pthread -I $GUESTS $WORKLOADS/interrupted.c -o interrupted")
        .pinned(),
    row("timer-ticks", &["./interrupted", "timer"])
        .setup("cc -O2 -pthread -I $GUESTS $WORKLOADS/interrupted.c -o interrupted"),
    row("tiny-loop", &["./interrupted", "tiny"])
        .setup("cc -O2 -pthread -I $GUESTS $WORKLOADS/interrupted.c -o interrupted"),
    row("pipe-loop-x10", &["./pipe_loop", "3000000"])
        .setup("cc -O2 $GUESTS/pipe_loop.c -o pipe_loop"),
    row("pipe-loop", &["./pipe_loop", "300000"]).setup("cc -O2 $GUESTS/pipe_loop.c -o pipe_loop"),
    row("handoffs", &["./handoffs", "100000", "pipe"])
        .setup("cc -O2 -pthread $GUESTS/handoffs.c -o handoffs")
        .pinned(),
    row("racing-heap", &["./racing_heap"])
        .setup("cc -O2 -pthread -I $GUESTS $WORKLOADS/racing_heap.c -o racing_heap")
        .pinned(),
];
