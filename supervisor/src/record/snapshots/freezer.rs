//! Makes a [`Capture`] of a program whose threads are all still.

use std::collections::{HashMap, HashSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use trace_format::PAGE_SIZE;

use super::capture::{Capture, Frozen, Space};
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

pub struct Freezer {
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
    /// The size of its private memory, if that is worth a twin.
    twin: Option<u64>,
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
        Self { threads, twins, points, chaos_traps, signals, spaces }
    }

    /// Whether the trace has all that the stopped threads have done.
    pub fn is_ready(&self) -> bool {
        !self.points.is_naming()
    }

    /// What a snapshot would involve now. It does not disturb the program.
    pub fn estimate(&self, dying: Option<SpaceId>) -> Extent {
        let mut extent = Extent { threads: self.threads.count() as u32, ..Extent::default() };
        let (mut seen, mut objects) = (HashSet::new(), HashMap::new());
        for thread in self.threads.filter(|thread| seen.insert(thread.space().id)) {
            let size = private_size(&thread);
            extent.spaces += 1;
            *match size {
                _ if dying == Some(thread.space().id) => &mut extent.dying,
                SMALLEST_TWIN.. => &mut extent.forked,
                _ => &mut extent.held,
            } += size;
            // What one process has touched of an object is the best guess at what that holds.
            let mut views = self.spaces.views().of_changed_objects(&thread.space());
            views.retain(|view| view.object.is_mutable());
            let touched = (!views.is_empty())
                .then(|| thread.task().proc().shared_resident_bytes().ok())
                .flatten();
            for view in views {
                let size = view.object.size().min(touched.unwrap_or(0));
                objects.entry(view.object.id).and_modify(|it| *it = size.max(*it)).or_insert(size);
            }
        }
        extent.held += objects.values().sum::<u64>();
        extent
    }

    /// `each` shows its visitor every thread. With the capture comes the size of the large address
    /// spaces that have no twin. There is none if some thread's place in the trace is unknown.
    pub fn freeze(
        &self,
        each: &mut dyn FnMut(Visitor) -> io::Result<()>,
        dying: Option<SpaceId>,
        handover: Arc<Handover>,
    ) -> io::Result<Option<(Capture, u64)>> {
        let (mut capture, mut chores) = (Capture::new(handover), HashMap::new());
        let mut is_known = true;
        each(&mut |thread, still| {
            let Some(state) = still.state(thread)? else {
                is_known = false;
                return Ok(());
            };
            let Chores { place, .. } = chores
                .entry(thread.space().id)
                .or_insert_with(|| self.add_space(&mut capture, thread, dying));
            capture.add_thread((thread.id, thread.task()), state, *place);
            Ok(())
        })?;
        if !is_known {
            return Ok(None);
        }
        self.spaces.objects().changed_files().iter().for_each(|it| capture.objects.add(it));
        let mut untwinned = 0;
        each(&mut |thread, still| {
            let Some(chores) = chores.get_mut(&thread.space().id) else { return Ok(()) };
            let has_any = chores.twin.is_some() || !chores.views.is_empty();
            // Injecting would lose the signal of the stop that it is in.
            if !has_any || self.signals.has_kept(thread) {
                return Ok(());
            }
            still.borrow(thread, |stopped| {
                self.do_chores(&mut capture, thread, stopped, chores).map(|size| untwinned += size)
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

    fn add_space(&self, capture: &mut Capture, thread: &Thread, dying: Option<SpaceId>) -> Chores {
        let (space, traps) = (thread.space(), thread.undo.traps());
        let is_dying = dying == Some(space.id);
        let original = |address| Some((address, traps.original(address)?));
        let mut originals = self.spaces.sites().stubs_in_replay(&space);
        originals.extend(self.chaos_traps.all(&space).into_iter().filter_map(original));
        originals.sort_unstable();
        let place = capture.add_space(Space {
            task: thread.task(),
            copy: if is_dying { Frozen::Dying } else { Frozen::Held },
            has_fork_advice: space.slot.has_fork_advice.load(Relaxed),
            originals,
        });
        let mut views = self.spaces.views().of_changed_objects(&space);
        views.iter().for_each(|view| capture.objects.add(&view.object));
        views.retain(|view| capture.objects.lacks_holes(view));
        let twin = Some(private_size(thread)).filter(|size| *size >= SMALLEST_TWIN && !is_dying);
        Chores { place, twin, views }
    }

    /// Returns the size of the address space, if it should have had a twin and has none.
    fn do_chores(
        &self,
        capture: &mut Capture,
        thread: &Thread,
        stopped: &mut Stopped,
        chores: &mut Chores,
    ) -> io::Result<u64> {
        for view in std::mem::take(&mut chores.views) {
            if capture.objects.lacks_holes(&view) {
                capture.objects.find_holes(thread, stopped, &view)?;
            }
        }
        let Some(size) = chores.twin.take() else { return Ok(0) };
        let Some(twin) = self.twins.make(thread, stopped)? else { return Ok(size) };
        capture.add_twin(chores.place, twin);
        Ok(0)
    }
}

fn private_size(thread: &Thread) -> u64 {
    faults::uncounted(|| thread.task().private_resident_pages()).unwrap_or(0) * PAGE_SIZE
}
