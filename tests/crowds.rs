//! So many threads or processes that the recorder no longer looks at each whenever one stops.

use crate::harness::Scenario;

fn replays(kind: &str) {
    for recorded in Scenario::guest("crowd").argument(kind).argument("100").replays() {
        assert_eq!(recorded.stderr, "");
    }
}

#[test]
fn threads_meet_at_a_barrier() {
    replays("threads");
}

#[test]
fn threads_are_killed_at_once() {
    replays("killed_threads");
}

#[test]
fn processes_end_at_once() {
    replays("processes");
}

#[test]
fn processes_that_share_memory_keep_their_order() {
    replays("sharers");
}
