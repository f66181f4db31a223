//! Keeps the pages that are read while the program waits, so that it need not wait for them to be
//! hashed, compressed and written too. That takes only memory which the program can well spare.

use std::io;

use crate::procfs::{Cgroups, ProcDir};
use crate::sys::heap;
use crate::trace::snapshots::{Sink, Target};

/// This much is kept with no look at the memory that is spare.
const ALWAYS_KEPT: u64 = 4 << 20;
/// More is kept only as long as this much stays spare, and as much again as is kept.
const LEAST_SPARE: u64 = 128 << 20;

#[derive(Default)]
pub struct HeldPages {
    pieces: Vec<(Target, u64, Vec<u8>)>,
    bytes: u64,
    room: Option<u64>,
}

impl HeldPages {
    /// Passes the pages on to `sink` at once if there is no room for them.
    pub fn add(&mut self, target: Target, start: u64, pages: &[u8], sink: Sink) -> io::Result<()> {
        let bytes = self.bytes + pages.len() as u64;
        let spare = || Cgroups::of(ProcDir::own()).map_or(0, |it| it.spare_memory());
        let room = || spare().saturating_sub(LEAST_SPARE) / 2;
        if bytes > ALWAYS_KEPT && bytes > *self.room.get_or_insert_with(room) {
            return sink(target, start, pages);
        }
        self.pieces.push((target, start, pages.into()));
        self.bytes = bytes;
        Ok(())
    }

    pub fn pass_on(self, sink: Sink) -> io::Result<()> {
        let passed = self.pieces.into_iter().try_for_each(|(to, at, pages)| sink(to, at, &pages));
        if self.bytes > ALWAYS_KEPT {
            heap::trim();
        }
        passed
    }
}
