//! Cuts a trace that has no snapshots, by replaying it and taking one.
//!
//! This is a debugger's replay, since the snapshot has to hold what only a debugger learns on the way.

use std::path::Path;

use anyhow::{Result, bail};

use super::alarm::Alarm;
use super::start;
use crate::progress::Progress;
use crate::replay::{self, OutputOptions, Replayed, Replayer};
use crate::trace::snapshots::Outline;
use crate::trace::{Packer, Trace};

/// How many events are played between two reports of progress.
const STRIDE: u64 = 1 << 14;

/// Gives a packer of the trace from the stop with this number on. `scratch` is an empty directory.
pub fn pack_by_replay<'a>(trace: &'a Trace, event: u64, scratch: &Path) -> Result<Packer<'a>> {
    replay::check_layout(&trace.header())?;
    replay::check_cpu(&trace.header())?;
    let index = place_before(trace, event)?;
    let (mut cursor, mut outline) = (trace.cursor(), Outline::default());
    let mut replayer = Replayer::new(trace, OutputOptions::default())?;
    let (_pinned, progress, mut never) = (replayer.pin(), Progress::new("replaying"), || false);
    let alarm = Alarm::new(&mut never)?;
    for passed in 1..=index {
        cursor.read()?.inspect(|entry| outline.follow(&entry.event()));
        if passed % STRIDE == 0 || passed == index {
            start::play_until(&mut replayer, passed, &alarm)?;
            progress.show(passed, index);
        }
    }
    Packer::after_new_snapshot(trace, (cursor, outline), &mut Replayed(&replayer), scratch)
}

/// The index of a stop, or of the first of the events that name it, if it is a point.
fn place_before(trace: &Trace, event: u64) -> Result<u64> {
    let (mut cursor, mut outline, mut stops) = (trace.cursor(), Outline::default(), 0);
    let (mut index, mut place) = (0, 0);
    while let Some(entry) = cursor.read()? {
        place = if outline.allows_snapshot() { index } else { place };
        stops += u64::from(entry.event().is_stop());
        if stops == event {
            return Ok(place);
        }
        outline.follow(&entry.event());
        index += 1;
    }
    bail!("there is no event {event}: the last is {stops}")
}
