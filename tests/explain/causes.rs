//! Each failure's report names its cause, and no innocent function.

use serde_json::Value;

use super::{Build, C, is_in, list, own_functions, report, sandbox_with};
use crate::harness::{Run, Sandbox};

const CXX: [Build; 2] =
    [Build("failures.cc", &["c++", "-g", "-O0"]), Build("failures.cc", &["c++", "-g", "-O2"])];
const RUST: [Build; 2] = [
    Build("failures.rs", &["rustc", "--edition=2021", "-g", "-Copt-level=0"]),
    Build("failures.rs", &["rustc", "--edition=2021", "-g", "-Copt-level=2"]),
];
const GO: [Build; 2] = [
    Build("failures.go", &["go", "build", "-gcflags=-N -l"]),
    Build("failures.go", &["go", "build"]),
];
const MUSL: Build = Build("failures.c", &["musl-gcc", "-g", "-O2"]);
const JEMALLOC: Build = Build(
    "failures.c",
    &["cc", "-g", "-O2", "-pthread", "-Wl,--no-as-needed", "-l:libjemalloc.so.2"],
);

/// A case, where it fails, the functions that its chain passes in order, and how the chain ends.
struct Case(&'static str, &'static str, &'static [&'static str], &'static str);

/// A case, the problem of its block, the functions of the block's history, and that of the bad access.
struct HeapCase(Case, &'static str, &'static [&'static str], &'static str);

/// The links of a chain, with those of its computations' sources.
fn links(chain: &Value) -> Vec<&Value> {
    let mut all = Vec::new();
    for link in list(chain) {
        all.push(link);
        all.extend(list(&link["sources"]).iter().flat_map(|source| links(&source["origin"])));
    }
    all
}

#[track_caller]
fn check(sandbox: &Sandbox, build: Build, &Case(name, symptom, causes, ending): &Case) -> Value {
    sandbox.record(&[], &["./failures", name]);
    let report = report(sandbox, &[]);
    let links = links(&report["origin"]);
    let seen: Vec<_> =
        links.iter().map(|link| (&link["kind"], &link["detail"], own_functions(link))).collect();
    let context = format!("{name} in {build:?}: {:?} {seen:?}", own_functions(&report));
    assert!(is_in(&report, symptom) && report["unfinished"].is_null(), "{context}");
    let mut rest = links.iter();
    assert!(causes.iter().all(|cause| rest.any(|link| is_in(link, cause))), "{context}");
    assert!(list(&report["origin"]).last().is_some_and(|link| link["kind"] == ending), "{context}");
    let functions = |text: &str| {
        text.lines().any(|line| line.contains("\"function\"") && line.contains("innocent"))
    };
    assert!(!functions(&format!("{report:#}")), "{context}");
    report
}

#[track_caller]
fn check_all(builds: &[Build], cases: &[Case]) {
    for build in builds {
        let sandbox = sandbox_with(*build);
        for case in cases {
            let report = check(&sandbox, *build, case);
            assert!(
                list(&report["heap"]).iter().all(|block| block["problem"].is_null()),
                "{:#}",
                report["heap"]
            );
        }
    }
}

#[track_caller]
fn check_heap(builds: &[Build], cases: &[HeapCase]) {
    for build in builds {
        let sandbox = sandbox_with(*build);
        for HeapCase(case, problem, history, access) in cases {
            let report = check(&sandbox, *build, case);
            let block = list(&report["heap"]).iter().find(|block| block["problem"] == *problem);
            let is_right = block.is_some_and(|block| {
                let events = list(&block["history"]);
                events.len() == history.len()
                    && events.iter().zip(*history).all(|(event, function)| is_in(event, function))
                    && is_in(&block["access"], access)
            });
            assert!(is_right, "{} in {build:?}: {:#}", case.0, report["heap"]);
        }
    }
}

#[test]
fn c_values_are_followed_through_copies_and_registers() {
    check_all(
        &C,
        &[
            Case("null_across_threads", "send_reply", &["clone_conn", "reset_conn"], "constant"),
            Case("large_copies", "send_reply", &["clone_conn", "wipe_table"], "constant"),
            Case("long_in_a_register", "serve_long", &["reset_conn"], "constant"),
            Case("zero_divisor", "split_load", &["release_share"], "constant"),
            Case("wild_call", "dispatch", &["poison_handler"], "constant"),
            Case("smashed_return", "read_request", &["fill_name"], "constant"),
            Case("failed_assertion", "check_conn", &["reset_conn"], "constant"),
            Case("handled_fault", "send_reply", &["reset_conn"], "constant"),
            Case("never_written", "send_reply", &[], "initial"),
        ],
    );
}

#[test]
fn c_values_are_followed_across_processes() {
    check_all(
        &C,
        &[
            Case("across_shared_memory", "send_reply", &["reset_conn"], "constant"),
            Case("across_fork", "send_reply", &["reset_conn"], "constant"),
            Case("across_a_pipe", "send_reply", &["post_conn", "reset_conn"], "constant"),
        ],
    );
}

#[test]
fn an_input_names_its_call_and_its_file() {
    for build in C {
        let report = check(
            &sandbox_with(build),
            build,
            &Case("from_a_file", "send_reply", &["load_config"], "input"),
        );
        let input = &report["origin"][0]["input"];
        assert!(input["syscall"] == "read" && input["source"] == "config.bin", "{input}");
    }
}

const READ_AFTER_FREE: HeapCase = HeapCase(
    Case("read_after_free", "send_reply", &["set_counters"], "constant"),
    "use_after_free",
    &["new_conn", "close_conn", "new_counters"],
    "send_reply",
);
const WRITE_AFTER_FREE: HeapCase = HeapCase(
    Case("write_after_free", "send_reply", &["set_counters"], "constant"),
    "use_after_free",
    &["new_counters", "drop_counters", "new_conn"],
    "set_counters",
);
const DOUBLE_FREE: HeapCase = HeapCase(
    Case("double_free", "shut_down", &["new_conn"], "allocated"),
    "double_free",
    &["new_conn", "close_conn"],
    "shut_down",
);
const ALIGNED_DOUBLE_FREE: HeapCase = HeapCase(
    Case("aligned_double_free", "shut_down", &["aligned_conn"], "allocated"),
    "double_free",
    &["aligned_conn", "close_conn"],
    "shut_down",
);
const OVERFLOW: HeapCase = HeapCase(
    Case("heap_overflow", "send_reply", &["copy_label"], "constant"),
    "overflow",
    &["new_counters", "new_conn"],
    "copy_label",
);
const UNINITIALIZED: HeapCase = HeapCase(
    Case("never_initialized", "dispatch", &["stamp_counters"], "constant"),
    "uninitialized",
    &["new_counters", "drop_counters", "bare_conn"],
    "dispatch",
);

#[test]
fn glibcs_blocks_have_their_history() {
    check_heap(&C, &[READ_AFTER_FREE, WRITE_AFTER_FREE, DOUBLE_FREE, OVERFLOW, UNINITIALIZED]);
    check_heap(&C[1..], &[ALIGNED_DOUBLE_FREE]);
}

#[test]
fn so_do_those_of_musl_and_jemalloc() {
    // musl's `memset` spreads its byte by multiplying.
    let overflow = HeapCase { 0: Case { 3: "computed", ..OVERFLOW.0 }, ..OVERFLOW };
    check_heap(&[MUSL], &[DOUBLE_FREE, ALIGNED_DOUBLE_FREE, overflow]);
    check_heap(&[JEMALLOC], &[WRITE_AFTER_FREE, OVERFLOW]);
}

#[test]
fn in_cxx() {
    check_all(
        &CXX,
        &[
            Case("moved_from", "bill", &["archive"], "constant"),
            Case("uncaught_exception", "print_line", &["skip_lines"], "computed"),
        ],
    );
    let case = Case("deleted_listener", "broadcast", &["start_tally"], "constant");
    check_heap(
        &CXX,
        &[HeapCase(
            case,
            "use_after_free",
            &["subscribe", "~Listener", "start_tally"],
            "broadcast",
        )],
    );
}

#[test]
fn in_rust() {
    check_all(
        &RUST,
        &[
            Case("unwrapped_none", "finish", &["disown"], "constant"),
            Case("index_out_of_bounds", "finish", &["misplace"], "computed"),
            Case("zero_divisor", "finish", &["dismiss"], "constant"),
            Case("raw_pointer", "finish", &["forge"], "constant"),
        ],
    );
}

#[test]
fn in_go() {
    check_all(
        &GO,
        &[
            Case("nil_pointer", "finish", &["hangUp"], "constant"),
            Case("index_out_of_range", "finish", &["misplace"], "computed"),
            Case("zero_divisor", "finish", &["dismiss"], "constant"),
            Case("nil_function", "finish", &["forget"], "constant"),
        ],
    );
}

/// Records a hang, with more time if the machine was too busy for it to get that far.
fn hang(sandbox: &Sandbox, case: &str, is_there: impl Fn(&Value) -> bool) -> Value {
    let mut reports = ["0.3", "2", "10"].into_iter().map(|limit| {
        sandbox.record(&["--timeout", limit], &["./failures", case]);
        report(sandbox, &[])
    });
    let report =
        reports.find(is_there).unwrap_or_else(|| panic!("{case}: {:#}", report(sandbox, &[])));
    assert_eq!(report["failure"]["kind"], "hang");
    report
}

fn check_rwlock(sandbox: &Sandbox, build: Build) {
    let is_for_rwlock = |wait: &&Value| wait["waits_for"] == "rwlock";
    for (case, taker) in [("reader_holds", "take_index"), ("writer_holds", "rebuild_index")] {
        let report = hang(sandbox, case, |report| {
            list(&report["locks"]).iter().any(|it| is_for_rwlock(&it))
        });
        let wait = list(&report["locks"]).iter().find(is_for_rwlock).unwrap();
        assert!(
            is_in(&wait["holder"], taker) && !list(&report["cycles"]).is_empty(),
            "{build:?}: {report:#}"
        );
    }
}

#[test]
fn a_deadlock_shows_who_took_each_lock_and_the_cycle() {
    let c = [["take_journal", "replay_log"], ["take_accounts", "transfer"]];
    let rust = [["lock_both", "main"], ["lock_both", "{{closure}}"]];
    for (build, takers) in [(C[0], c), (C[1], c), (MUSL, c), (RUST[1], rust)] {
        let sandbox = sandbox_with(build);
        check_rwlock(&sandbox, build);
        let report = hang(&sandbox, "deadlock", |report| !list(&report["cycles"]).is_empty());
        let waits: Vec<_> =
            list(&report["locks"]).iter().filter(|wait| wait["waits_for"] == "mutex").collect();
        let [first, second] = waits[..] else { panic!("{report:#}") };
        assert!(first["blocked_by"] == second["thread"] && second["blocked_by"] == first["thread"]);
        assert_eq!(list(&report["cycles"][0]).len(), 2);
        for functions in takers {
            let is_taker =
                |wait: &&Value| functions.iter().all(|function| is_in(&wait["holder"], function));
            assert!(waits.iter().any(is_taker), "{functions:?} in {build:?}: {report:#}");
        }
        assert!(!waits.iter().any(|wait| is_in(&wait["holder"], "innocent_audit")));
    }
}

#[test]
fn a_spinning_thread_is_shown_with_its_loop() {
    for build in C {
        let wait = &hang(&sandbox_with(build), "spin", |report| {
            report["locks"][0]["waits_for"] == "spinning"
        })["locks"][0];
        let is_only_there =
            list(&wait["loop"]).iter().all(|frame| frame["function"] == "await_ready");
        assert!(
            is_only_there && wait["loop"][0].is_object() && wait["symbol"] == "is_ready",
            "{wait:#}"
        );
    }
}

#[test]
fn the_tutorials_redis_module_writes_to_a_job_that_was_freed() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(
        concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/slow_module.c").as_ref(),
        "slow_module.c",
    );
    sandbox.shell("cc -g -shared -fPIC -pthread slow_module.c -o slow.so");
    let server = "record redis-server --port 0 --unixsocket redis.sock --crash-log-enabled no --loadmodule ./slow.so";
    let server = sandbox.backspin(&server.split(' ').collect::<Vec<_>>()).start();
    server.wait_for("eady to accept connections");
    sandbox.shell(
        "printf 'slow.square 2000\\nnote.set hello\\n' | redis-cli -s redis.sock
         while redis-cli -s redis.sock note.get; do sleep 0.3; done",
    );
    server.finish().exits_with(139);

    let report = report(&sandbox, &[]);
    let (store, block) = (&report["origin"][0], &report["heap"][0]);
    assert!(
        is_in(&report, "note_get")
            && is_in(store, "work")
            && store["thread"] != report["failure"]["thread"],
        "{report:#}"
    );
    let history = ["slow_square", "on_timeout", "note_set"].iter().enumerate();
    let is_whole = history.into_iter().all(|(at, function)| is_in(&block["history"][at], function));
    assert!(
        is_whole && block["problem"] == "use_after_free" && is_in(&block["access"], "work"),
        "{block:#}"
    );
}
