//! A state that a replay can return to, any number of times.

use std::collections::BTreeSet;

use super::objects::{Contents, Objects};
use super::point_finder::PointFinder;
use super::position::Position;
use super::processes::Processes;
use crate::tracee::Task;

/// A clone of each owner that events change, and what those clones do not hold themselves.
pub struct Checkpoint {
    pub(super) position: Position,
    pub(super) processes: Processes,
    pub(super) objects: Objects,
    pub(super) points: PointFinder,
    pub(super) contents: Contents,
}

/// The bytes that `checkpoints` hold beyond what the `present` processes need. It walks page tables.
pub fn footprint<'a>(
    present: &Processes,
    checkpoints: impl Iterator<Item = &'a Checkpoint>,
) -> u64 {
    let present: BTreeSet<_> = tasks(present).collect();
    let (mut all, mut copies) = (present.clone(), 0);
    for checkpoint in checkpoints {
        all.extend(tasks(&checkpoint.processes));
        copies += checkpoint.contents.size();
    }
    // `Pss` divides a page among the tasks that share it, so the sum counts each page once.
    copies + sum(&all, "Pss_Anon").saturating_sub(sum(&present, "Anonymous"))
}

fn tasks(processes: &Processes) -> impl Iterator<Item = Task> {
    processes.spaces().map(|space| space.host_to_read().task())
}

fn sum(tasks: &BTreeSet<Task>, size: &str) -> u64 {
    tasks.iter().filter_map(|task| task.proc().rollup_bytes(size).ok()).sum()
}
