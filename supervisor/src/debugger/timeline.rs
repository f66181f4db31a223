//! Moments, and the checkpoints that lie behind the present one.
//!
//! A *stretch* is what one thread runs to reach one stop event. Native running counts nothing, so
//! where it stops inside a stretch, a new *anchor* starts a new count. How far apart two anchors lie
//! is worked out only when someone goes backward from one to the other.
//!
//! Going back drops the checkpoints that it passes. So all checkpoints lie on the path that led to
//! the present, and on that path anchors are in the order in which they were made.
//!
//! Each snapshot in the trace counts as a checkpoint too, which is loaded when it is first needed.
//! Those lie on every path, so going "back" to a moment that is yet to come skips ahead to one.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::start;
use crate::procfs;
use crate::replay::{Checkpoint, Replayer};

/// The least running time between checkpoints, which is also what a first step back re-runs.
const MIN_INTERVAL: Duration = Duration::from_millis(40);

/// The same while a search or a jump runs on from a snapshot. A busy program copies much of its heap
/// after each checkpoint, and few of these will be of use.
const SPARSE_INTERVAL: Duration = Duration::from_millis(750);

/// Checkpoints are at least this many times their own cost apart. The cost that can be measured is
/// the `fork`; the page faults that follow it come to several times as much.
const INTERVAL_PER_COST: u32 = 40;

/// A search runs a whole gap between checkpoints again, however late in it the hit comes.
const DISTANCE_PER_GAP: u32 = 2;

/// In less time than this, no program fills enough fresh memory to slow a `fork` down.
const TIME_TO_FILL_MEMORY: Duration = Duration::from_millis(10);

/// Checkpoints are given up to keep one part in this many of the machine's memory available.
const SPARE_MEMORY_SHARE: u64 = 8;

/// A run keeps this many checkpoints however short memory is: the first, the latest, which may be at
/// the present moment, and the one that the present is then measured from.
const FEWEST_CHECKPOINTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// The index of the next event.
    pub index: u64,
    anchor: Anchor,
    /// Instructions since the anchor.
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Anchor(u64);

impl Anchor {
    const STRETCH_START: Self = Self(0);
}

impl Moment {
    /// Just after the event before `index`.
    pub fn at(index: u64) -> Self {
        Self { index, anchor: Anchor::STRETCH_START, count: 0 }
    }

    pub fn is_between_events(self) -> bool {
        self == Self::at(self.index)
    }

    pub fn with_count(self, count: u64) -> Self {
        Self { count, ..self }
    }

    /// Whether counting instructions leads here from an earlier moment.
    pub fn is_measured_from(self, earlier: Self) -> bool {
        self.anchor == Anchor::STRETCH_START || self.with_count(0) == earlier.with_count(0)
    }
}

/// A checkpoint, with its moment and the running time up to it.
#[derive(Clone)]
struct Saved {
    moment: Moment,
    clock: Duration,
    state: Rc<Checkpoint>,
}

#[derive(Clone)]
pub struct Timeline {
    now: Moment,
    /// How long it took to run from the start to now.
    clock: Duration,
    /// The clock at the latest [`Self::prepare_for_checkpoints`].
    prepared: Duration,
    /// These are in order of time, and the first is as far back as one can go.
    checkpoints: Vec<Saved>,
    /// The indices of the trace's snapshots, in order.
    snapshots: Vec<u64>,
    /// A checkpoint that a search may return to, which stays until the next rewind.
    kept: Option<Moment>,
    anchors: u64,
    interval: Duration,
    is_sparse: bool,
    /// The bytes that checkpoints may hold, if the user has said.
    budget: Option<u64>,
    /// Whether the program has run with an `int3` in its code since the first checkpoint.
    pub may_have_seen_int3: bool,
}

impl Timeline {
    /// Starts where the replayer is, which is between events.
    pub fn new(replayer: &Replayer, budget: Option<u64>) -> Result<Self> {
        let (now, clock) = (Moment::at(replayer.position().index()), Duration::ZERO);
        let checkpoints = vec![Saved { moment: now, clock, state: replayer.checkpoint()?.into() }];
        Ok(Self {
            now,
            clock,
            prepared: clock,
            checkpoints,
            snapshots: start::later_snapshots(replayer.trace()),
            kept: None,
            anchors: 0,
            interval: MIN_INTERVAL,
            is_sparse: false,
            budget,
            may_have_seen_int3: false,
        })
    }

    /// Forgets the past. The replayer is between events.
    pub fn start_again(&mut self, replayer: &Replayer) -> Result<()> {
        *self = Self::new(replayer, self.budget)?;
        Ok(())
    }

    /// Makes `state`, which is between events and not after the present, as far back as one can go.
    pub fn begin_at(&mut self, index: u64, state: Checkpoint) {
        let moment = Moment::at(index);
        self.checkpoints.retain(|checkpoint| checkpoint.moment > moment);
        self.checkpoints.insert(0, Saved { moment, clock: Duration::ZERO, state: state.into() });
    }

    /// The latest checkpoint from which the event at `index` is still to come.
    pub fn state_before(&self, index: u64) -> Option<&Checkpoint> {
        self.checkpoints.iter().rfind(|it| it.moment.index <= index).map(|it| &*it.state)
    }

    /// A copy that has the fewest checkpoints, of which the latest is at the present moment.
    pub fn excerpt(&self, replayer: &Replayer) -> Result<Self> {
        let mut excerpt = Self { kept: None, ..self.clone() };
        if self.latest().moment != self.now {
            excerpt.add_checkpoint(replayer)?;
        }
        excerpt.drop_oldest_while(FEWEST_CHECKPOINTS, |_| true);
        Ok(excerpt)
    }

    /// A copy that has every checkpoint, and then the one that an excerpt has at the present moment.
    pub fn ending_as(&self, excerpt: &Self) -> Self {
        let mut copy = Self { kept: None, ..self.clone() };
        copy.checkpoints
            .extend((self.latest().moment != self.now).then(|| excerpt.latest().clone()));
        copy
    }

    pub fn checkpoint_count(&self) -> usize {
        self.checkpoints.len()
    }

    /// The bytes that the checkpoints hold.
    pub fn footprint(&self, replayer: &Replayer) -> u64 {
        replayer.footprint(self.checkpoints.iter().map(|checkpoint| &*checkpoint.state))
    }

    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn start(&self) -> Moment {
        self.checkpoints[0].moment
    }

    /// The latest checkpoint before `moment`, which is not the start.
    pub fn checkpoint_before(&self, moment: Moment) -> Moment {
        let mut moments = self.checkpoints.iter().map(|checkpoint| checkpoint.moment);
        let live = moments.rfind(|earlier| *earlier < moment).unwrap_or(self.start());
        let mut snapshots = self.snapshots.iter().map(|index| Moment::at(*index));
        snapshots.rfind(|earlier| *earlier < moment).map_or(live, |snapshot| snapshot.max(live))
    }

    pub fn has_checkpoint_at(&self, moment: Moment) -> bool {
        self.checkpoints.iter().any(|checkpoint| checkpoint.moment == moment)
    }

    /// Their indices, in order.
    pub fn snapshots(&self) -> &[u64] {
        &self.snapshots
    }

    /// Whether it may have skipped parts of the run, which then have no checkpoints.
    pub fn has_snapshots(&self) -> bool {
        !self.snapshots.is_empty()
    }

    /// Keeps the checkpoint that [`Self::rewind`] would take for `moment`, in place of any other.
    pub fn keep_checkpoint_for(&mut self, moment: Moment) {
        let mut moments = self.checkpoints.iter().map(|checkpoint| checkpoint.moment);
        self.kept = moments.rfind(|earlier| *earlier <= moment);
    }

    pub fn passed_events(&mut self, index: u64) {
        if index != self.now.index {
            self.now = Moment::at(index);
        }
    }

    pub fn ran_counted(&mut self, instructions: u64) {
        self.now.count += instructions;
    }

    pub fn ran_uncounted(&mut self) {
        self.anchors += 1;
        self.now = Moment { anchor: Anchor(self.anchors), count: 0, ..self.now };
    }

    pub fn spent(&mut self, time: Duration) {
        self.clock += time;
    }

    /// How much more running makes a checkpoint due.
    pub fn until_checkpoint(&self) -> Duration {
        let interval =
            self.interval.max(if self.is_sparse { SPARSE_INTERVAL } else { MIN_INTERVAL });
        (self.latest().clock + interval).saturating_sub(self.clock)
    }

    pub fn set_sparse(&mut self, is_sparse: bool) {
        self.is_sparse = is_sparse;
    }

    pub fn checkpoint(&mut self, replayer: &mut Replayer) -> Result<()> {
        if self.latest().moment == self.now {
            self.clock = self.latest().clock;
            return Ok(());
        }
        self.prepare_for_checkpoints(replayer);
        let began = Instant::now();
        self.add_checkpoint(replayer)?;
        // The `fork` would otherwise come later, and be missing from the measured cost.
        if replayer.processes().current().is_ok() {
            replayer.unshare_current_space()?;
        }
        self.interval = MIN_INTERVAL.max(began.elapsed() * INTERVAL_PER_COST);
        self.thin();
        self.save_memory(replayer);
        Ok(())
    }

    /// Makes the next checkpoints cheaper, if the program has run for long enough to fill much memory.
    fn prepare_for_checkpoints(&mut self, replayer: &mut Replayer) {
        if self.clock >= self.prepared + TIME_TO_FILL_MEMORY {
            self.prepared = self.clock;
            replayer.use_huge_pages();
        }
    }

    /// Each checkpoint may hold a copy of all that the program writes, and the oldest share the least.
    fn save_memory(&mut self, replayer: &Replayer) {
        self.drop_oldest_while(FEWEST_CHECKPOINTS, |it| {
            is_memory_short() || it.is_over_budget(replayer)
        });
    }

    fn is_over_budget(&self, replayer: &Replayer) -> bool {
        self.budget.is_some_and(|budget| self.footprint(replayer) > budget)
    }

    /// To be called between requests, when any checkpoint but the first can be done without.
    pub fn tidy(&mut self, replayer: &mut Replayer) {
        self.kept = None;
        self.prepare_for_checkpoints(replayer);
        self.drop_oldest_while(1, |it| it.is_over_budget(replayer));
        self.drop_oldest_while(FEWEST_CHECKPOINTS, |_| is_memory_short());
    }

    fn add_checkpoint(&mut self, replayer: &Replayer) -> Result<()> {
        let state = replayer.checkpoint()?.into();
        self.checkpoints.push(Saved { moment: self.now, clock: self.clock, state });
        Ok(())
    }

    fn drop_oldest_while(&mut self, fewest: usize, are_too_many: impl Fn(&Self) -> bool) {
        let mut oldest = 1;
        while self.checkpoints.len() >= fewest + oldest && are_too_many(self) {
            if self.is_kept(oldest) {
                oldest += 1;
            } else {
                self.checkpoints.remove(oldest);
            }
        }
    }

    fn is_kept(&self, index: usize) -> bool {
        self.kept == Some(self.checkpoints[index].moment)
    }

    /// Drops checkpoints while no gap grows longer than a part of its distance from the present. That leaves
    /// a logarithmic number, and going back some way costs a small multiple of running that far.
    fn thin(&mut self) {
        for middle in (1..self.checkpoints.len() - 1).rev() {
            let [before, after] = [middle - 1, middle + 1].map(|at| self.checkpoints[at].clock);
            if DISTANCE_PER_GAP * (after - before) < self.clock - after && !self.is_kept(middle) {
                self.checkpoints.remove(middle);
            }
        }
    }

    /// Goes back to the latest checkpoint that is not after `moment`.
    pub fn rewind(&mut self, replayer: &mut Replayer, moment: Moment) -> Result<()> {
        let kept = self.checkpoints.partition_point(|checkpoint| checkpoint.moment <= moment);
        self.checkpoints.truncate(kept.max(1));
        let later = self.latest().moment.index + 1..=moment.index;
        let loaded = start::load_latest(replayer, &mut self.snapshots, later)
            .and_then(|index| index.map_or(Ok(()), |index| self.add_snapshot(replayer, index)));
        (self.now, self.clock) = (self.latest().moment, self.latest().clock);
        (self.kept, self.prepared) = (None, self.clock);
        replayer.restore(&self.latest().state).and(loaded)
    }

    /// Makes a checkpoint of the snapshot that has just been loaded.
    fn add_snapshot(&mut self, replayer: &Replayer, index: u64) -> Result<()> {
        let start = replayer.trace().starting_at(|snapshot| snapshot.index <= index);
        let recorded = Duration::from_nanos(start.start().map_or(0, |it| it.landmark.nanoseconds));
        (self.now, self.clock) = (Moment::at(index), recorded.max(self.latest().clock));
        self.add_checkpoint(replayer)
    }

    fn latest(&self) -> &Saved {
        self.checkpoints.last().expect("the first is never dropped")
    }
}

fn is_memory_short() -> bool {
    procfs::machine_memory()
        .is_ok_and(|memory| memory.available < memory.total / SPARE_MEMORY_SHARE)
}
