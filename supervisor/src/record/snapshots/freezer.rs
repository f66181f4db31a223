//! Makes a [`Capture`] of a program whose threads are all still.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use trace_format::PAGE_SIZE;

use super::capture::{Capture, Frozen, Space};
use super::changes::{Changes, SMALLEST_TRACKED};
use super::gathering::Visitor;
use super::handover::Handover;
use super::timing::Extent;
use crate::faults;
use crate::record::chaos::ChaosTraps;
use crate::record::memory::{AddressSpaces, View};
use crate::record::model::{SpaceId, Thread, Threads};
use crate::record::points::Points;
use crate::record::signals::Signals;
use crate::record::twins::Twins;
use crate::tracee::Stopped;

/// Less than this is read in about the time that a twin takes to make.
const SMALLEST_TWIN: u64 = 1 << 20;
/// So is this fraction of a large heap.
const FORKED_PER_READ: u64 = 128;

pub struct Freezer {
    changes: Changes,
    threads: Rc<Threads>,
    twins: Rc<Twins>,
    points: Rc<Points>,
    chaos_traps: Rc<ChaosTraps>,
    signals: Rc<Signals>,
    spaces: Rc<AddressSpaces>,
}

/// What is yet to be done for an address space, by any one of its threads.
struct Chores {
    place: usize,
    /// The size of its private memory, and how much of that is to be read if it is worth a twin.
    size: u64,
    twin: Option<u64>,
    must_track: bool,
    views: Vec<View>,
}

impl Freezer {
    pub fn new(
        threads: Rc<Threads>,
        twins: Rc<Twins>,
        points: Rc<Points>,
        chaos_traps: Rc<ChaosTraps>,
        signals: Rc<Signals>,
        spaces: Rc<AddressSpaces>,
    ) -> Self {
        Self {
            changes: Changes::new(points.clone()),
            threads,
            twins,
            points,
            chaos_traps,
            signals,
            spaces,
        }
    }

    /// Whether the trace has all that the stopped threads have done.
    pub fn is_ready(&self) -> bool {
        !self.points.is_naming()
    }

    /// For when the latest capture has become a whole snapshot.
    pub fn note_taken(&self) {
        self.changes.note_taken();
    }

    /// What a snapshot would involve now. It does not disturb the program.
    pub fn estimate(&self, dying: Option<SpaceId>) -> Extent {
        let mut extent = Extent { threads: self.threads.count() as u32, ..Extent::default() };
        let (mut seen, mut objects) = (HashSet::new(), HashMap::new());
        for thread in self.threads.filter(|thread| seen.insert(thread.space().id)) {
            let size = private_size(&thread);
            extent.spaces += 1;
            let written = self.changes.expected(thread.space().id);
            let to_read = written.unwrap_or(size).min(size);
            extent.scanned += written.map_or(0, |_| size);
            if dying == Some(thread.space().id) {
                extent.later += to_read;
            } else if is_worth_twin(size, to_read) {
                (extent.forked, extent.later) = (extent.forked + size, extent.later + to_read);
            } else {
                extent.held += to_read;
            }
            // Only what one process has touched shows how much shared memory holds.
            let mut views = self.spaces.views().of_changed_objects(&thread.space());
            views.retain(|view| view.object.is_mutable());
            let touched = (!views.is_empty())
                .then(|| thread.task().proc().shared_resident_bytes().ok())
                .flatten();
            for view in views {
                let size = view.object.most_data(touched.unwrap_or(0));
                objects.entry(view.object.id).and_modify(|it| *it = size.max(*it)).or_insert(size);
            }
        }
        extent.held += objects.values().sum::<u64>();
        extent
    }

    /// `each` shows its visitor every thread. With the capture comes what there is to read in the address
    /// spaces that could have no twin, or none within `limit`. There is none if some thread's place in the trace is unknown.
    pub fn freeze(
        &self,
        each: &mut dyn FnMut(Visitor) -> io::Result<()>,
        (dying, limit): (Option<SpaceId>, Duration),
        handover: Arc<Handover>,
    ) -> io::Result<Option<(Capture, u64)>> {
        let (mut capture, mut chores) = (Capture::new(handover), HashMap::new());
        let mut is_known = true;
        each(&mut |thread, still| {
            let Some(state) = still.state(thread)? else {
                is_known = false;
                return Ok(());
            };
            let Chores { place, .. } = match chores.entry(thread.space().id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.add_space(&mut capture, thread, dying)?),
            };
            capture.add_thread((thread.id, thread.task()), state, *place);
            Ok(())
        })?;
        if !is_known {
            return Ok(None);
        }
        self.spaces.objects().changed_files().iter().for_each(|it| capture.objects.add(it));
        self.changes.forget_all_but(&|space| chores.contains_key(&space));
        let forked = chores.values().filter(|it| it.twin.is_some()).map(|it| it.size).sum();
        let may_fork = Extent { forked, ..Extent::default() }.pause() <= limit;
        let mut untwinned = 0;
        each(&mut |thread, still| {
            let Some(chores) = chores.get_mut(&thread.space().id) else { return Ok(()) };
            let has_any =
                chores.twin.is_some() && may_fork || chores.must_track || !chores.views.is_empty();
            // Injecting would lose the signal of the stop that it is in.
            if !has_any || self.signals.has_kept(thread) {
                return Ok(());
            }
            still.borrow(thread, |stopped| {
                self.do_chores(&mut capture, thread, stopped, chores, may_fork)
                    .map(|size| untwinned += size)
            })
        })?;
        untwinned += chores.values().filter_map(|chores| chores.twin).sum::<u64>();
        Ok(Some((capture, untwinned)))
    }

    /// Keeps `all` files that nothing maps out of the next snapshot, or else those that it would have to
    /// read. Every log must have been drained.
    pub fn leave_out_idle_files(&self, all: bool) {
        self.spaces.objects().retire_idle(&|object| all || object.differs_from_copy());
    }

    fn add_space(
        &self,
        capture: &mut Capture,
        thread: &Thread,
        dying: Option<SpaceId>,
    ) -> io::Result<Chores> {
        let (space, traps) = (thread.space(), thread.undo.traps());
        let is_dying = dying == Some(space.id);
        let original = |address| Some((address, traps.original(address)?));
        let mut originals = self.spaces.sites().stubs_in_replay(&space);
        originals.extend(self.chaos_traps.all(&space).into_iter().filter_map(original));
        originals.sort_unstable();
        let (size, unchanged) = (private_size(thread), self.changes.take_unchanged(thread)?);
        let place = capture.add_space(Space {
            unchanged: unchanged.spans,
            task: thread.task(),
            copy: if is_dying { Frozen::Dying } else { Frozen::Held },
            has_fork_advice: space.slot.has_fork_advice.load(Relaxed),
            originals,
        });
        let mut views = self.spaces.views().of_changed_objects(&space);
        views.iter().for_each(|view| capture.objects.add(&view.object));
        views.retain(|view| capture.objects.lacks_holes(view));
        let twin =
            Some(unchanged.rest.unwrap_or(size)).filter(|it| is_worth_twin(size, *it) && !is_dying);
        let must_track =
            size >= SMALLEST_TRACKED && !is_dying && !self.changes.is_tracked(space.id);
        Ok(Chores { place, size, twin, must_track, views })
    }

    /// Returns what there is to read in the address space, if it should have had a twin and has none.
    fn do_chores(
        &self,
        capture: &mut Capture,
        thread: &Thread,
        stopped: &mut Stopped,
        chores: &mut Chores,
        may_fork: bool,
    ) -> io::Result<u64> {
        for view in std::mem::take(&mut chores.views) {
            if capture.objects.lacks_holes(&view) {
                capture.objects.find_holes(thread, stopped, &view)?;
            }
        }
        if std::mem::take(&mut chores.must_track)
            && let Some(thread) = self.threads.get(thread.task())
        {
            self.changes.track(&thread, stopped)?;
        }
        let Some(to_read) = chores.twin.take_if(|_| may_fork) else { return Ok(0) };
        let Some(twin) = self.twins.make(thread, stopped)? else { return Ok(to_read) };
        capture.add_twin(chores.place, twin);
        Ok(0)
    }
}

fn is_worth_twin(size: u64, to_read: u64) -> bool {
    to_read >= SMALLEST_TWIN.max(size / FORKED_PER_READ)
}

fn private_size(thread: &Thread) -> u64 {
    faults::uncounted(|| thread.task().private_resident_pages()).unwrap_or(0) * PAGE_SIZE
}
