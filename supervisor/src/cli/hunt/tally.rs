//! What the runs of a hunt have shown so far, and whether their failure looks like a race.

use std::path::Path;
use std::time::{Duration, Instant};

use super::attempt::Attempt;
use crate::trace::{Summary, Trace};

/// Chaos may well catch a race in the first run. So if that fails, the hunt goes on until one passes,
/// this many have failed, or this time has gone by.
const FAILURES_OF_NO_RACE: u64 = 4;
const TIME_TO_CONFIRM: Duration = Duration::from_secs(10);

pub struct Tally {
    is_chaotic: bool,
    passed: u64,
    failed: u64,
    /// Chaos only adds to a run, so the shortest is the nearest to the program's own length.
    shortest: Option<Duration>,
    first_failure: Option<(Attempt, u8, Instant)>,
}

pub struct Failure {
    pub attempt: Attempt,
    pub status: u8,
    /// How many runs have failed, if none has passed.
    in_a_row: Option<u64>,
}

impl Tally {
    pub fn new(is_chaotic: bool) -> Self {
        Self { is_chaotic, passed: 0, failed: 0, shortest: None, first_failure: None }
    }

    pub fn add(&mut self, attempt: Attempt, status: u8) {
        if status == 0 {
            self.passed += 1;
            self.shortest = self.shortest.into_iter().chain([attempt.began.elapsed()]).min();
        } else {
            self.failed += 1;
            self.first_failure.get_or_insert((attempt, status, Instant::now()));
        }
    }

    pub fn passed(&self) -> u64 {
        self.passed
    }

    pub fn finished(&self) -> u64 {
        self.passed + self.failed
    }

    pub fn expected_length(&self) -> Option<Duration> {
        self.shortest
    }

    pub fn wants_more(&self) -> bool {
        self.first_failure.as_ref().is_none_or(|(_, _, time)| {
            self.is_chaotic
                && self.passed == 0
                && self.failed < FAILURES_OF_NO_RACE
                && time.elapsed() < TIME_TO_CONFIRM
        })
    }

    pub fn into_failure(self) -> Option<Failure> {
        let (attempt, status, _) = self.first_failure?;
        Some(Failure { attempt, status, in_a_row: (self.passed == 0).then_some(self.failed) })
    }
}

impl Failure {
    /// Says why this may be no race, if there is a reason to think so.
    pub fn doubt(&self, trace: &Path) -> Option<String> {
        const ADVICE: &str = "no race at all; see whether the command ever passes by itself";
        match self.in_a_row {
            Some(1) => Some(format!("the very first run failed, so this may be {ADVICE}")),
            Some(runs) => {
                Some(format!("the first {runs} runs all failed, so this looks like {ADVICE}"))
            }
            None => ran_alone(trace).then(|| {
                "this run had one thread and handled no signal, so this looks like no race within \
                 the program; look at its inputs, such as the time, random numbers, or files that \
                 the runs share"
                    .into()
            }),
        }
    }
}

fn ran_alone(trace: &Path) -> bool {
    Trace::open(trace).is_ok_and(|trace| {
        let summary = Summary::of(&trace);
        let is_whole = summary.damage.is_none() && summary.ended_early.is_none();
        is_whole && summary.threads == 1 && !summary.has_survived_signal
    })
}
