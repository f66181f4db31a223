//! The program outlives a failure or a panic of the recorder at any operation. Only a debug build
//! can inject those.
#![cfg(debug_assertions)]

use std::ops::RangeInclusive;

use super::{confined, refusal, replay};
use crate::harness::{Finished, Run, Sandbox};

/// How the recorder is run.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Fast,
    Slow,
    /// Under a filter, so that calls are trapped by Syscall User Dispatch.
    Dispatched,
}

struct Trial {
    sandbox: Sandbox,
    part: &'static str,
    way: Way,
    native: Finished,
}

impl Trial {
    fn new(part: &'static str, way: Way) -> Self {
        let sandbox = Sandbox::new();
        // A static musl program starts in very few operations.
        sandbox.add_guest_built_by("musl-gcc", "outlives", &["-static"]);
        sandbox.add_guest("confine", &[]);
        let native = sandbox.command("./outlives").arg(part).run().exits_with(7);
        Self { sandbox, part, way, native }
    }

    fn record(&self, fault: &str) -> Finished {
        let mut words = vec!["bin/backspin", "record", "--stats", "-o", "trace"];
        words.extend((self.way == Way::Slow).then_some("-n"));
        words.extend(["./outlives", self.part]);
        let mut command = if self.way == Way::Dispatched {
            confined(&self.sandbox, &[refusal(syscalls::Sysno::acct, 1)], &words)
        } else {
            self.sandbox.backspin(&words[1..])
        };
        let _ = std::fs::remove_dir_all(self.sandbox.path("trace"));
        command.env("BACKSPIN_FAULT", fault).run()
    }

    fn operations(&self) -> RangeInclusive<u64> {
        1..=self.record("").exits_with(7).statistic("fallible operations")
    }

    /// Returns whether the fault came about. A run of several threads may have fewer operations.
    fn survives(&self, kind: &str, operation: u64) -> bool {
        let fault = format!("{kind}:{operation}");
        let recorded = self.record(&fault);
        let is_native =
            (recorded.status, &recorded.stdout) == (self.native.status, &self.native.stdout);
        let warnings = recorded.stderr.matches("backspin:").count();
        assert!(
            is_native && warnings <= 1 && !recorded.stderr.contains("panicked at\n"),
            "{fault}: {recorded}"
        );
        let replayed = replay(&self.sandbox, "trace");
        assert!(
            replayed.status == 0 && recorded.stdout.starts_with(&replayed.stdout),
            "{fault}: {replayed}"
        );
        assert_eq!(
            replayed.stderr.contains("injected fault"),
            warnings == 1,
            "{fault}: {replayed}"
        );
        assert!(warnings == 1 || replayed.stdout == recorded.stdout, "{fault}: {replayed}");
        warnings == 1
    }

    /// Failures and panics take turns, unless `FAULT_KIND` names one.
    fn survives_each(&self, operations: impl Iterator<Item = u64>) {
        let chosen = std::env::var("FAULT_KIND");
        let kind = |turn: usize| chosen.as_deref().unwrap_or(["fail", "panic"][turn % 2]);
        let outcomes: Vec<_> =
            operations.enumerate().map(|(turn, it)| self.survives(kind(turn), it)).collect();
        let faults = outcomes.iter().filter(|came_about| **came_about).count();
        assert!(
            2 * faults > outcomes.len(),
            "only {faults} of {} faults came about",
            outcomes.len()
        );
    }

    fn survives_all(&self) {
        self.survives_each(self.operations());
    }

    fn survives_a_sample(&self, count: usize) {
        let (mut rng, operations) = (fastrand::Rng::with_seed(count as u64), self.operations());
        self.survives_each((0..count).map(|_| rng.u64(operations.clone())));
    }
}

#[test]
fn at_every_operation_on_files_and_instructions() {
    Trial::new("files", Way::Fast).survives_all();
}

#[test]
fn at_every_operation_on_signals() {
    Trial::new("signals", Way::Fast).survives_all();
}

#[test]
fn at_every_operation_on_processes() {
    Trial::new("processes", Way::Slow).survives_all();
}

/// Each trap of the recorder's makes the kernel take that signal off its queue.
#[test]
fn a_blocked_signal_that_looks_like_a_fault_stays_pending() {
    Trial::new("forged", Way::Fast).survives_all();
}

#[test]
fn at_seeded_operations_of_a_threaded_server() {
    [Way::Fast, Way::Slow, Way::Dispatched]
        .into_iter()
        .for_each(|way| Trial::new("server", way).survives_a_sample(30));
}

#[test]
#[ignore = "it takes several minutes"]
fn at_every_operation_in_every_way() {
    for part in ["files", "signals", "processes", "server"] {
        [Way::Fast, Way::Slow, Way::Dispatched]
            .into_iter()
            .for_each(|way| Trial::new(part, way).survives_all());
    }
}

/// Under the baton, the two threads of this part would need a point at each of their handoffs.
#[test]
fn threads_run_in_parallel_afterwards() {
    let trial = Trial::new("parallel", Way::Fast);
    let ended = trial.record("").exits_with(7).complains_of(&["trap flag"]);
    assert!(
        ended.stdout == trial.native.stdout && ended.statistic("points named by state") < 10,
        "{ended}"
    );
}

#[test]
fn calls_at_known_sites_make_no_stop_afterwards() {
    let trial = Trial::new("busy", Way::Fast);
    let ended = trial.record("").exits_with(7).complains_of(&["trap flag"]);
    assert!(
        ended.stdout == trial.native.stdout && ended.statistic("ptrace stops") < 1000,
        "{ended}"
    );
}
