//! Chooses how to name each point.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use trace_format::{Addr, Event, HLT, Registers, ThreadId};

use super::hashing::Hashing;
use super::laps::LapSites;
use super::patience::{Cost, patience_with_first_point};
use super::tracking::{Tracking, resident_pages};
use crate::counter::{Counter, Stretch};
use crate::points::{
    Baseline, Draft, LongString, Unwritten, Written, checksum, count_is_unique_at, name_by_count,
    repeated_at,
};
use crate::record::failure::{Failure, Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{
    AtRest, Continuation, Halted, Next, Owner, Space, SpaceId, Thread, Turn,
};
use crate::record::options::Options;
use crate::record::samples::Samples;
use crate::record::stats::Counters;
use crate::record::table::Table;
use crate::record::twins::Twins;
use crate::rewrite::SYSCALL;
use crate::tracee::{Stopped, is_gone};

/// Hashing these takes some 10 ms. Counting laps slows a loop down, so fewer are not worth it.
const LEAST_PAGES_FOR_SITE: u64 = 8 << 10;
/// Merely asking which of these have been written takes some milliseconds.
const LEAST_RESIDENT_PAGES_FOR_SITE: u64 = 256 << 10;
/// How many ticks of the clock a point waits for a place where a count can name it.
const MOST_POSTPONEMENTS: u8 = 8;

pub struct Points {
    journal: Rc<Journal>,
    counters: Rc<Counters>,
    counter: Option<Rc<dyn Counter>>,
    logs_checksums: bool,
    samples: Samples,
    tracking: Tracking,
    hashing: Hashing,
    lap_sites: LapSites,
    costs: Table<SpaceId, Cost>,
    /// The threads whose last stop was a point inside the string instruction at this address, and
    /// that have not left it.
    strings: Table<ThreadId, Addr>,
    /// For each thread whose branches are counted, with how often its point has been put off.
    stretches: Table<ThreadId, (Stretch, u8)>,
    tries_in_32_bit_code: Table<ThreadId, u8>,
}

impl Points {
    pub fn new(
        options: &Options,
        journal: Rc<Journal>,
        twins: Rc<Twins>,
        counters: Rc<Counters>,
    ) -> Self {
        let (costs, strings, stretches) = Default::default();
        Self {
            hashing: Hashing::new(journal.clone(), twins),
            samples: Samples::new(journal.clone()),
            journal,
            counters,
            counter: options.counter.clone(),
            logs_checksums: options.checksum,
            tracking: Tracking::new(options.dirty_pages),
            lap_sites: LapSites::default(),
            costs,
            strings,
            stretches,
            tries_in_32_bit_code: Table::default(),
        }
    }

    pub fn samples(&self) -> &Samples {
        &self.samples
    }

    /// How long a thread that seems to spin may go on before it is worth a point.
    pub fn patience_with_spin(&self, thread: &Thread) -> Duration {
        self.costs.get(thread.space().id).map_or(Duration::ZERO, |cost| cost.patience_with_spin())
    }

    /// How long to wait for a syscall before naming a point.
    pub fn patience(&self, thread: &Thread, least: Duration) -> Duration {
        let space = thread.space();
        least
            + match self.costs.get(space.id) {
                Some(cost) if self.hashing.is_busy_with(&space) => {
                    cost.patience_beside_twin(self.tracking.tracks_writes(space.id))
                }
                Some(cost) => cost.patience(),
                None if self.stretches.get(thread.id).is_some() => Duration::ZERO,
                None => patience_with_first_point(thread),
            }
    }

    /// For each stop, with the trap after a string instruction that the thread had until then.
    pub fn note_trap_removed(&self, thread: &Thread, trap: Option<Addr>) {
        self.lap_sites.note_trap(thread, false);
        if trap.is_none() {
            self.strings.remove(thread.id);
        }
    }

    /// Whether its point needs no hashes, since it has stayed in one instruction from its last stop on.
    pub fn is_free(&self, thread: &Thread) -> bool {
        self.strings.get(thread.id).is_some()
    }

    /// Whether to let it run on, and interrupt it again, rather than hash its memory here.
    pub fn postpones(&self, thread: &Thread, ip: Addr) -> bool {
        let Some(mut counted) = self.stretches.get(thread.id) else { return false };
        let postpones =
            counted.1 < MOST_POSTPONEMENTS && !count_is_unique_at(&thread.space().memory, ip);
        counted.1 += u8::from(postpones);
        postpones
    }

    /// For a thread that is due to rest. Returns whether it has been given a trap at a counted site, and
    /// is to run on to that.
    pub fn awaits_lap(
        &self,
        turn: &Turn,
        registers: &Registers,
        is_counted: impl Fn(Addr) -> bool,
    ) -> io::Result<bool> {
        let thread = &turn.thread();
        let site = self.lap_sites.awaited(thread, registers).filter(|site| is_counted(*site));
        let is_set = site.map_or(Ok(false), |site| set_trap(thread, site))?;
        self.lap_sites.note_trap(thread, is_set);
        Ok(is_set)
    }

    /// Names the moment of a thread that is at the counted site with this index.
    pub fn name_lap(&self, turn: Turn, index: usize) -> Result<Next> {
        let (thread, registers) = (&turn.thread(), turn.registers()?.normalized());
        let (site, count) = (registers.ip(), thread.space().slot.laps.count(index));
        self.log_count(&turn, &Event::Laps { site, count })?;
        self.strings.remove(thread.id);
        self.lap_sites.note_counted_point(thread, site);
        Ok(Next::Proceed(turn.rest_with(&registers)?))
    }

    fn log_count(&self, turn: &Turn, count: &Event) -> io::Result<()> {
        let (thread, began) = (&turn.thread(), Instant::now());
        let quiet = thread.group().quiet_for().as_nanos() as u64;
        name_by_count(turn, count, quiet, &mut |event| self.journal.log(thread, event))?;
        self.counters.count_point_by_count();
        self.note_cost(thread, began, true);
        Ok(())
    }

    fn note_cost(&self, thread: &Thread, began: Instant, has_paid: bool) {
        let space = thread.space().id;
        self.costs.set(space, Cost::after(self.costs.remove(space), began, has_paid));
    }

    /// Whether a point of this thread's could be so dear that its loop gets a counted site.
    pub fn may_be_dear(&self, thread: &Thread) -> bool {
        self.counter.is_none() && resident_pages(thread) >= LEAST_PAGES_FOR_SITE
    }

    /// Whether a thread at rest has just had so dear a point that its loop should get a counted site.
    pub fn wants_lap_site(&self, thread: &Thread) -> bool {
        self.lap_sites.take_wish(thread)
    }

    pub fn note_lap_site(&self, thread: &Thread, site: Addr) {
        if self.lap_sites.assign(thread, site)
            && let Some(mut cost) = self.costs.get(thread.space().id)
        {
            cost.note_paid();
        }
    }

    /// For a thread that is due to rest, but is in 32-bit code, in which replay can find no point.
    pub fn await_64_bit_code(&self, thread: &Thread) -> Result<()> {
        let mut tries = self.tries_in_32_bit_code.row(thread.id);
        *tries = tries.wrapping_add(1);
        if *tries != 0 {
            return Ok(());
        }
        let why = "a thread had to be interrupted in 32-bit code";
        self.journal.log(thread, &Event::Unrecorded(why));
        Err(Failure::must_end(why))
    }

    /// Names the moment at which a thread has stopped at `ip`, or else lets it run on to a place that
    /// can be named.
    pub fn name(&self, turn: Turn, ip: Addr) -> Result<Next> {
        let thread = &turn.thread();
        let is_free = self.strings.remove(thread.id).is_some();
        // `rrpage` may have just declined this call, leaving registers that replay never has.
        if refusable(turn.read_value(ip))? == Ok(SYSCALL) {
            return Next::resume(turn.keep());
        }
        let is_in_string = repeated_at(&thread.space().memory, ip).is_some();
        if is_in_string && !self.settle_string(&turn)? {
            trap_after_string(thread, ip)?;
            if is_free {
                self.strings.set(thread.id, ip);
            }
            return Next::resume(turn.keep());
        }
        self.name_here(turn, ip, is_free, is_in_string)
    }

    /// For a thread that a single step has brought to `ip`, and that has yet to begin that instruction.
    pub fn name_step(&self, turn: Turn, ip: Addr) -> Result<Next> {
        self.strings.remove(turn.thread().id);
        self.name_here(turn, ip, false, false)
    }

    fn name_here(
        &self,
        mut turn: Turn,
        ip: Addr,
        is_free: bool,
        is_in_string: bool,
    ) -> Result<Next> {
        let (thread, began) = (&turn.thread(), Instant::now());
        let (space, quiet) = (thread.space(), thread.group().quiet_for().as_nanos() as u64);
        let mut pending = None;
        if let Some(branches) = self.branches_to(&turn, ip) {
            self.log_count(&turn, &Event::Branches(branches))?;
        } else if is_free {
            let draft = Draft::without_pages(&turn, &space.memory, quiet)?;
            draft.emit(&mut |event| self.journal.log(thread, event));
            self.counters.count_point_by_state();
        } else {
            let draft = self.tracking.with_namer(&space, |namer| {
                namer.choose_method(&mut turn)?;
                namer.draft(&turn, &space.memory, space.slot.laps.stretch(), quiet)
            })?;
            let resident = resident_pages(thread);
            self.tracking.note_asked(thread, resident);
            let is_dear = draft.unhashed_pages() >= LEAST_PAGES_FOR_SITE
                || resident >= LEAST_RESIDENT_PAGES_FOR_SITE;
            if is_dear && !is_in_string && self.counter.is_none() {
                self.lap_sites.note_dear_point(thread);
            }
            pending = self.hashing.begin(&mut turn, draft, resident)?;
            self.counters.count_point_by_state();
            self.note_cost(thread, began, is_in_string);
        }
        if is_in_string {
            self.strings.set(thread.id, ip);
        }
        let registers = turn.registers()?.normalized();
        let turn = turn.rest_with(&registers)?;
        Ok(match pending {
            Some(pending) => Next::After(pending, Continuation::AtRest(turn.keep())),
            None => Next::Proceed(turn),
        })
    }

    /// Makes a thread stop at the instruction that it is about to come to.
    pub fn trap_at(&self, turn: &Turn, address: Addr) -> io::Result<()> {
        set_trap(&turn.thread(), address).map(drop)
    }

    /// Whether a thread rests at a point that the trace does not have yet.
    pub fn is_naming(&self) -> bool {
        self.hashing.has_jobs()
    }

    pub fn counts_branches(&self) -> bool {
        self.counter.is_some()
    }

    /// Whether a point can be named inside the string instruction that the thread is in.
    fn settle_string(&self, turn: &Turn) -> io::Result<bool> {
        let registers = turn.registers()?;
        match LongString::at(&turn.thread().space().memory, &registers) {
            Some(string) if self.counter.is_none() => string.settle(turn, registers),
            _ => Ok(false),
        }
    }

    /// Comes first for a thread at rest, whose point may have yet to be logged.
    pub fn note_rest(&self, at_rest: &AtRest) -> io::Result<()> {
        let thread = &at_rest.thread();
        if let Some(time) = self.hashing.finish(thread)?
            && let Some(mut cost) = self.costs.get(thread.space().id)
        {
            cost.add(time);
        }
        self.tries_in_32_bit_code.remove(thread.id);
        self.lap_sites.note_rest(thread);
        self.count_branches_afresh(at_rest);
        Ok(())
    }

    pub fn prepare_to_run(&self, at_rest: &mut AtRest) -> io::Result<()> {
        let thread = &at_rest.thread();
        self.tracking.prepare_to_run(at_rest)?;
        if let Some(ip) = self.strings.remove(thread.id)
            && at_rest.registers()?.ip() == ip
            && trap_after_string(thread, ip)?
        {
            self.strings.set(thread.id, ip);
        }
        Ok(())
    }

    pub fn tick(&self, now: Instant) {
        self.tracking.tick(now);
    }

    /// For a call that may write anywhere.
    pub fn baseline(&self, turn: &mut Turn) -> io::Result<Baseline> {
        let space = turn.thread().space();
        self.tracking.with_namer(&space, |namer| namer.baseline(turn, &space.memory))
    }

    pub fn log_changes_since(&self, baseline: &Baseline, thread: &Thread) -> io::Result<()> {
        let (space, task) = (thread.space(), thread.task());
        let changed = self
            .tracking
            .with_namer(&space, |it| it.changed_since(baseline, task, &space.memory))?;
        changed.into_iter().try_for_each(|span| self.journal.log_memory(thread, span))
    }

    /// Starts a record of the pages that are written, with no effect on points, if the kernel can keep
    /// one. It may inject syscalls.
    pub fn track_writes(
        &self,
        thread: &Rc<Thread>,
        stopped: &mut Stopped,
    ) -> io::Result<Option<Written>> {
        self.tracking.add_reader(thread, stopped)
    }

    /// The memory that has not been written since such a record was last read.
    pub fn take_unwritten(
        &self,
        thread: &Thread,
        record: &Written,
    ) -> io::Result<Option<Unwritten>> {
        self.tracking.with_namer(&thread.space(), |namer| {
            namer.tracker().map(|it| it.take_unwritten(thread.task(), record)).transpose()
        })
    }

    /// Names the moment at which a thread was killed, from its exit stop, where it can run no injected call.
    pub fn name_last(&self, halted: &Halted) -> io::Result<()> {
        let thread = &halted.thread();
        let (space, quiet) = (thread.space(), thread.group().quiet_for().as_nanos() as u64);
        let stretch = space.slot.laps.stretch();
        let mut draft = self
            .tracking
            .with_namer(&space, |it| it.draft(halted, &space.memory, stretch, quiet))?;
        draft.hash(halted.task(), &space.memory);
        draft.emit(&mut |event| self.journal.log(thread, event));
        self.counters.count_point_by_state();
        Ok(())
    }

    /// Under `--checksum`, logs hashes of all that the program has written.
    pub fn log_checksum(&self, thread: &Thread) -> io::Result<()> {
        if !self.logs_checksums {
            return Ok(());
        }
        checksum(thread.task(), &thread.space().memory, &mut |event| {
            self.journal.log(thread, event)
        })
    }

    fn count_branches_afresh(&self, at_rest: &AtRest) {
        let Some(counter) = &self.counter else { return };
        let id = at_rest.thread().id;
        let old = self.stretches.remove(id).map(|(stretch, _)| stretch);
        let stretch = old.map_or_else(|| Stretch::new(counter.clone(), at_rest), Ok);
        let begun = stretch.and_then(|mut stretch| stretch.begin(at_rest).map(|()| stretch));
        if let Some(stretch) = self.unless_counter_failed(begun) {
            self.stretches.set(id, (stretch, 0));
        }
    }

    /// The count that names the moment of a thread that is stopped at `ip`, if one does.
    fn branches_to(&self, halted: &Halted, ip: Addr) -> Option<u64> {
        let thread = halted.thread();
        let counted = self.stretches.get(thread.id)?.0.branches(halted);
        self.unless_counter_failed(counted)
            .filter(|_| count_is_unique_at(&thread.space().memory, ip))
    }

    fn unless_counter_failed<T>(&self, result: io::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && !is_gone(error)
        {
            self.journal.warn(format!(
                "a thread's branch counter failed: {error}. Its points are named by state instead"
            ));
        }
        result.ok()
    }
}

/// Makes the thread trap at the end of the string instruction at `ip`, and says whether it could.
fn trap_after_string(thread: &Thread, ip: Addr) -> io::Result<bool> {
    match repeated_at(&thread.space().memory, ip) {
        Some(instruction) => set_trap(thread, ip + instruction.len() as u64),
        None => Ok(false),
    }
}

fn set_trap(thread: &Thread, next: Addr) -> io::Result<bool> {
    let (memory, mut original) = (&thread.space().memory, [0]);
    // Shared code that is not writable takes no trap, and then the next interrupt has to do.
    Ok(memory.peek(next, &mut original) == 1
        && refusable(thread.undo.patch(memory, next, &original, &[HLT]))?.is_ok())
}

impl Owner for Points {
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        self.tracking.inherit(parent, child);
        Ok(())
    }

    fn forget(&self, thread: &Thread) {
        self.tracking.forget(thread);
        self.hashing.forget(thread);
        self.lap_sites.forget(thread);
        self.strings.remove(thread.id);
        self.stretches.remove(thread.id);
        self.tries_in_32_bit_code.remove(thread.id);
    }

    fn forget_space(&self, space: &Space) {
        self.tracking.forget_space(space);
        self.hashing.forget_space(space);
        self.costs.remove(space.id);
        self.samples.forget(space);
    }
}
