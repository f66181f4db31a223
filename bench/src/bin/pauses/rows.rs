//! What runs beside the ticking thread. To add a row, add it here.

pub struct Row {
    pub name: &'static str,
    /// The longest wait that is allowed, in milliseconds.
    pub bar: f64,
    /// A shell script that runs once, in the row's empty directory. `$WORKLOADS` and `$GUESTS` are
    /// `bench/workloads` and `tests/guests`.
    pub setup: &'static str,
    /// A shell script that runs the program without the recorder.
    pub native: &'static str,
    /// A shell script that records the program in `trace`, with `$BACKSPIN`. The program prints
    /// `longest wait: N ms`, as `ticking.h` does.
    pub record: &'static str,
}

const BUSY_HEAP: &str = "cc -O2 -pthread -I $GUESTS $WORKLOADS/busy_heap.c -o busy_heap
    cc -O2 $GUESTS/refusing.c -o refusing";

const DISK: &str = "cc -O2 -pthread -I $GUESTS $WORKLOADS/disk.c -o disk
    cc -O2 $GUESTS/stall_disk.c -o stall_disk";

pub const ROWS: &[Row] = &[
    Row {
        name: "quiet-heap",
        bar: 100.0,
        setup: BUSY_HEAP,
        native: "./busy_heap compute 2048",
        record: "$BACKSPIN record --stats -o trace ./busy_heap compute 2048",
    },
    Row {
        name: "random-writes",
        bar: 150.0,
        setup: BUSY_HEAP,
        native: "./busy_heap scatter 2048",
        record: "$BACKSPIN record --stats -o trace ./busy_heap scatter 2048",
    },
    // Like Docker's default profile, this filter refuses `userfaultfd` and `pidfd_getfd`.
    Row {
        name: "container",
        bar: 250.0,
        setup: BUSY_HEAP,
        native: "./busy_heap compute 1024",
        record: "./refusing $BACKSPIN record --stats -o trace ./busy_heap compute 1024",
    },
    Row {
        name: "go",
        bar: 200.0,
        setup: "go build -o collector $WORKLOADS/collector.go",
        native: "./collector 256",
        record: "$BACKSPIN record --stats -o trace ./collector 256",
    },
    Row {
        name: "mapped-file",
        bar: 100.0,
        setup: DISK,
        native: "./disk map 1024",
        record: "$BACKSPIN record --stats -o trace ./disk map 1024",
    },
    Row {
        name: "stalled-disk",
        bar: 100.0,
        setup: DISK,
        native: "./disk read 6",
        record: "$BACKSPIN record --stats -o trace ./disk read 6 &
            sleep 1; ./stall_disk $! 4000 >/dev/null; wait $!",
    },
];
