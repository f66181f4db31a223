//! Naming a moment of a replay, so that a re-run can stop at it.

use std::io;

use trace_format::Event;

use super::expected::PageHashes;
use super::run::Search;
use crate::points::dirty::DirtyTracking;
use crate::points::name::Namer;
use crate::tracee::{Memory, Stopped};

/// The re-run ends at the thread's next stop event, so the search needs no bound on its time.
const UNBOUNDED_NANOSECONDS: u64 = 1 << 50;

/// A search for the state that the task is in now. The task does not run.
pub fn search_for_present(stopped: &Stopped, memory: &Memory) -> io::Result<Search> {
    let (mut hashes, mut search) = (PageHashes::default(), None);
    let mut keep = |event: &Event| match event {
        Event::PageHashes(pairs) => hashes.extend(*pairs),
        Event::Point(point) => search = Some(Search::new(point, std::mem::take(&mut hashes))),
        _ => {}
    };
    let mut namer = Namer::new(Some(DirtyTracking::Hash));
    let mut draft = namer.draft(stopped, memory, 0, UNBOUNDED_NANOSECONDS)?;
    draft.hash(stopped.task(), memory);
    draft.emit(&mut keep);
    Ok(search.expect("naming ends with a point"))
}
