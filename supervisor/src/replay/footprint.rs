//! How much memory snapshots hold.

use std::collections::BTreeSet;

use super::replayer::State;
use super::{Replayer, Snapshot};

impl Replayer {
    /// The bytes that `snapshots` hold beyond what the present state needs. It walks page tables.
    pub fn footprint<'a>(&self, snapshots: impl Iterator<Item = &'a Snapshot>) -> u64 {
        let present: BTreeSet<_> = tasks(&self.state).collect();
        let (mut all, mut copies) = (present.clone(), 0);
        for snapshot in snapshots {
            all.extend(tasks(&snapshot.state));
            copies += snapshot.contents.size();
        }
        // A page is divided among those who share it, so the sum counts it once.
        let together: u64 = all.iter().filter_map(|task| rollup(*task, "Pss_Anon")).sum();
        let needed: u64 = present.iter().filter_map(|task| rollup(*task, "Anonymous")).sum();
        copies + together.saturating_sub(needed)
    }
}

fn tasks(state: &State) -> impl Iterator<Item = i32> {
    state.spaces.values().map(|space| space.view().task().0)
}

fn rollup(task: i32, field: &str) -> Option<u64> {
    crate::procfs::ProcDir(task).rollup_bytes(field).ok()
}
