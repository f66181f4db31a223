//! Recorded processes stay apart, and the recorder's memory leaves room under ordinary limits.

use crate::harness::{PATHS, Run, Sandbox};

fn apart() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("apart", &[]);
    sandbox
}

#[test]
fn what_a_process_has_read_is_in_no_other_and_goes_with_its_credentials() {
    for options in PATHS {
        let recorded = apart().record(options, &["./apart", "secrets"]).succeeds();
        // That it finds the secret itself shows that the search works.
        let expected = "earlier child 0, later child 0\nitself 1\nafter setuid 0\n";
        assert_eq!((&*recorded.stdout, &*recorded.stderr), (expected, ""));
    }
}

fn survives_scribbling(seeds: std::ops::Range<u32>) {
    let sandbox = apart();
    let native = sandbox.shell("./apart 0");
    for seed in seeds {
        let recorded = sandbox.record(&[], &["./apart", &seed.to_string()]).succeeds();
        assert!(
            recorded.stdout == native.stdout && !recorded.stderr.contains("panicked"),
            "{recorded}"
        );
    }
}

#[test]
fn scribbling_costs_no_more_than_the_trace() {
    survives_scribbling(0..12);
}

#[test]
#[ignore = "it takes minutes"]
fn scribbling_with_many_seeds() {
    survives_scribbling(12..300);
}

#[test]
fn ordinary_limits_leave_room_to_record() {
    let (sandbox, limits) = (apart(), "ulimit -v 300000; ulimit -f 16384");
    let native = sandbox.shell(&format!("{limits}; ./apart limits"));
    let recorded = sandbox.shell(&format!("{limits}; backspin record ./apart limits"));
    sandbox.replay().succeeds().prints_the_same_as(&recorded.prints_the_same_as(&native));
}

#[test]
fn a_limit_that_leaves_none_is_named() {
    let script = ["-c", "ulimit -f 100; backspin record true"];
    Sandbox::new().command("sh").args(script).run().exits_with(125).complains_of(&["ulimit -f"]);
}
