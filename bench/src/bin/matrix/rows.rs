//! The programs. To add one, add it here.

/// A row runs in a directory that holds the files of `bench/programs` and `tests/guests`, and an
/// empty `run`. Whatever differs from run to run belongs on stderr.
pub struct Row {
    pub name: &'static str,
    /// A shell script that runs once.
    pub setup: &'static str,
    /// What is recorded, as words between spaces. It must succeed.
    pub command: &'static str,
    /// A shell script that runs beside the command, outside the recording.
    pub client: &'static str,
    pub quick: bool,
    pub needs_root: bool,
}

const fn row(name: &'static str, command: &'static str) -> Row {
    Row { name, setup: "", command, client: "", quick: false, needs_root: false }
}

impl Row {
    const fn setup(self, setup: &'static str) -> Self {
        Self { setup, ..self }
    }

    const fn client(self, client: &'static str) -> Self {
        Self { client, ..self }
    }

    const fn quick(self) -> Self {
        Self { quick: true, ..self }
    }

    const fn needs_root(self) -> Self {
        Self { needs_root: true, ..self }
    }
}

pub const ROWS: &[Row] = &[
    row("redis", "sh -e redis.sh").client("cd run; sh -e ../redis-client.sh").quick(),
    row("redis-module", "sh slow-module.sh")
        .setup("cc -g -shared -fPIC -pthread slow_module.c -o slow_module.so")
        .client("sh -e slow-module-client.sh")
        .quick(),
    row("postgres", "sh -e postgres.sh"),
    row("postgres-from-root", "runuser --preserve-environment -u nobody -- sh -e postgres.sh")
        .needs_root(),
    row("mariadb-aio", "sh -e mariadb.sh aio").client("sh -e mariadb-client.sh"),
    row("mariadb-io_uring", "sh -e mariadb.sh io_uring").client("sh -e mariadb-client.sh"),
    row("fio-libaio", "sh -e fio.sh libaio"),
    row("fio-io_uring", "sh -e fio.sh io_uring"),
    row("echo", "./echo")
        .setup("cc -O2 echo.c -luring -o echo")
        .client("python3 echo-client.py")
        .quick(),
    row("sqlite-mmap", "sh -e sqlite-mmap.sh").quick(),
    row("lmdb", "./lmdb").setup("cc -O2 lmdb.c -llmdb -o lmdb").quick(),
    row("cpython-threading", "python3 cpython.py test_threading"),
    row("cpython-signal", "python3 cpython.py test_signal"),
    row("cpython-subprocess", "python3 cpython.py test_subprocess"),
    row("cpython-os", "python3 cpython.py test_os"),
    row("cpython-socket", "python3 cpython.py test_socket"),
    row("cpython-asyncio", "python3 cpython.py test_asyncio"),
    row("cpython-multiprocessing", "python3 cpython.py test_multiprocessing_fork"),
    row("go", "./goroutines").setup("go build goroutines.go").quick(),
    row("jvm", "java -Xmx32m -XX:+UseG1GC Race").setup("javac Race.java"),
    row("node", "node workers.js").quick(),
    row("rust", "sh -e cargo-test.sh").setup("sh -e cargo-test.sh"),
    row("c-musl", "./handoffs 1000 futex")
        .setup("musl-gcc -O2 -static handoffs.c -o handoffs")
        .quick(),
    row("c-asan", "sh -e leak.sh").setup("cc -g -fsanitize=address leak.c -o leak").quick(),
    row("c-openmp", "./openmp").setup("cc -O2 -fopenmp openmp.c -o openmp").quick(),
    row("c++", "./exceptions").setup("c++ -O2 -pthread exceptions.cc -o exceptions").quick(),
    row(
        "stress-signal",
        "sh stress.sh alarm itimer kill nanosleep pidfd sigabrt sigchld sigfd sigfpe sigio signal
            signest sigpending sigpipe sigq sigrt sigsegv sigsuspend sigtrap sleep timer timerfd
            hrtimers bad-altstack fault",
    ),
    row(
        "stress-memory",
        "sh stress.sh brk bigheap context env madvise malloc mcontend membarrier memfd mincore
            misaligned mlock mmap mmapaddr mmapfixed mmaphuge mmapmany mprotect mremap
            msync msyncmany munmap pagemove pageswap remap rmap stack stackmmap tlb-shootdown vm
            vm-addr vm-rw vm-segv vm-splice zero",
    ),
    row(
        "stress-ipc",
        "sh stress.sh epoll eventfd fifo futex mq msg mutex pipe pipeherd poll ring-pipe sem
            sem-sysv sendfile shm shm-sysv sock sockfd sockpair splice tee udp",
    ),
    row(
        "stress-file",
        "sh stress.sh access chattr chdir chmod chown copy-file dentry dir dirdeep dirmany dnotify
            dup fallocate fcntl fiemap file-ioctl filename flock fpunch fsize getdent handle hdd
            inode-flags inotify iomix ioprio lease link locka lockf lockofd mknod open readahead
            rename revio seek symlink sync-file touch utime xattr",
    ),
    row("stress-aio", "sh stress.sh aio aiol io-uring"),
    row(
        "stress-scheduler",
        "sh stress.sh affinity close daemon exec exit-group fork nice pthread ptrace
            race-sched resched schedpolicy session spawn switch vfork vforkmany wait yield zombie",
    ),
    row("firefox", "sh -e firefox.sh"),
    row("chromium", "sh -e chromium.sh"),
];
