//! Brings a thread to rest between syscalls, by naming the moment so that replay can find it.
//!
//! A point is named by the state of the thread and its memory, or under `--points=rcb` by a count of
//! branches. State costs a pass over the pages written since the last point, so the other owners ask
//! here how patient to be: they wait nine times that cost for a syscall first, which keeps points to
//! a tenth of the run. A few places cannot be named, such as a stub or the middle of a `rep`
//! instruction. A thread there runs on to the next place that can.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use iced_x86::{Decoder, DecoderOptions};
use trace_format::{Addr, Event, HLT, ThreadId};

use super::failure::{Failure, Result, refusable};
use super::journal::Journal;
use super::model::{AtRest, Halted, Owner, Space, SpaceId, Thread, Turn};
use super::options::Options;
use super::samples::Samples;
use super::stats::Counters;
use super::table::Table;
use crate::counter::{Counter, Stretch};
use crate::faults;
use crate::points::{Baseline, DirtyTracking, Namer, checksum, count_is_unique_at, name_by_count};
use crate::rewrite::SYSCALL;
use crate::tracee::is_gone;

const WAIT_PER_COST: u32 = 9;
/// What it takes to read and hash a page of another process, on a fast machine.
const LEAST_NANOSECONDS_PER_PAGE: u64 = 500;
/// How many ticks of the clock a point waits for a place where a count can name it.
const MOST_POSTPONEMENTS: u8 = 8;

pub struct Points {
    journal: Rc<Journal>,
    counters: Rc<Counters>,
    tracking: Option<DirtyTracking>,
    counter: Option<Rc<dyn Counter>>,
    logs_checksums: bool,
    samples: Samples,
    namers: Table<SpaceId, Namer>,
    /// The spaces that have had a namer, and the copies that `fork` has made of them.
    tracked: Table<SpaceId, ()>,
    /// What naming a point has lately cost.
    costs: Table<SpaceId, Duration>,
    /// For each thread whose branches are counted, with how often its point has been put off.
    stretches: Table<ThreadId, (Stretch, u8)>,
    tries_in_32_bit_code: Table<ThreadId, u8>,
}

impl Points {
    pub fn new(options: &Options, journal: Rc<Journal>, counters: Rc<Counters>) -> Self {
        let (namers, tracked, costs, stretches) = Default::default();
        let (tracking, counter) = (options.dirty_pages, options.counter.clone());
        Self {
            samples: Samples::new(journal.clone()),
            journal,
            counters,
            tracking,
            counter,
            logs_checksums: options.checksum,
            namers,
            tracked,
            costs,
            stretches,
            tries_in_32_bit_code: Table::default(),
        }
    }

    pub fn samples(&self) -> &Samples {
        &self.samples
    }

    pub fn cost(&self, thread: &Thread) -> Duration {
        *self.costs.row(thread.space().id)
    }

    /// How long to wait for a syscall before naming a point.
    pub fn patience(&self, thread: &Thread, least: Duration) -> Duration {
        let cost = match self.cost(thread) {
            // The first point hashes all memory.
            Duration::ZERO if self.stretches.get(thread.id).is_none() => {
                let pages = faults::uncounted(|| thread.task().private_resident_pages());
                Duration::from_nanos(pages.unwrap_or(0) * LEAST_NANOSECONDS_PER_PAGE)
            }
            cost => cost,
        };
        least + WAIT_PER_COST * cost
    }

    /// Whether to let it run on, and interrupt it again, rather than hash its memory here.
    pub fn postpones(&self, thread: &Thread, ip: Addr) -> bool {
        let Some(mut counted) = self.stretches.get(thread.id) else { return false };
        let postpones =
            counted.1 < MOST_POSTPONEMENTS && !count_is_unique_at(&thread.space().memory, ip);
        counted.1 += u8::from(postpones);
        postpones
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

    /// Whether a thread at `ip` has to run on before a point can be named. If it is in a `rep`
    /// instruction, it is made to trap at that instruction's end.
    pub fn must_run_on(&self, turn: &Turn, ip: Addr) -> io::Result<bool> {
        // `rrpage` may have just declined this call, leaving registers that replay never has.
        if refusable(turn.read_value(ip))? == Ok(SYSCALL) {
            return Ok(true);
        }
        let (thread, mut code) = (turn.thread(), [0; 16]);
        let memory = &thread.space().memory;
        let length = memory.peek(ip, &mut code);
        let instruction = Decoder::new(64, &code[..length], DecoderOptions::NONE).decode();
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        if !(repeats && instruction.is_string_instruction()) {
            return Ok(false);
        }
        let next = instruction.len();
        // Shared code that is not writable takes no trap, and then the next interrupt has to do.
        refusable(thread.undo.patch(memory, ip + next as u64, &code[next..=next], &[HLT]))?.ok();
        Ok(true)
    }

    pub fn name(&self, mut turn: Turn, ip: Addr) -> Result<Turn<AtRest>> {
        let (thread, started) = (&turn.thread(), Instant::now());
        let (space, quiet) = (thread.space(), thread.group().quiet_for().as_nanos() as u64);
        let mut log = |event: &Event| self.journal.log(thread, event);
        if let Some(branches) = self.branches_to(&turn, ip) {
            name_by_count(&turn, branches, quiet, &mut log)?;
            self.counters.count_point_by_count();
        } else {
            self.with_namer(&space, |namer| namer.name(&mut turn, &space.memory, quiet, &mut log))?;
            self.counters.count_point_by_state();
        }
        self.costs.set(space.id, started.elapsed());
        let registers = turn.registers()?.normalized();
        Ok(turn.rest_with(&registers)?)
    }

    /// For a call that may write anywhere.
    pub fn baseline(&self, turn: &mut Turn) -> io::Result<Baseline> {
        let space = turn.thread().space();
        self.with_namer(&space, |namer| namer.baseline(turn, &space.memory))
    }

    pub fn log_changes_since(&self, baseline: &Baseline, thread: &Thread) -> io::Result<()> {
        let (space, task) = (thread.space(), thread.task());
        let changed =
            self.with_namer(&space, |it| it.changed_since(baseline, task, &space.memory))?;
        changed.into_iter().try_for_each(|span| self.journal.log_memory(thread, span))
    }

    /// Tracking marks a mapping, and the kernel then no longer merges it with new neighbours.
    pub fn may_have_split_mappings(&self, space: &Space) -> bool {
        self.tracked.get(space.id).is_some()
    }

    fn with_namer<T>(&self, space: &Space, work: impl FnOnce(&mut Namer) -> T) -> T {
        self.tracked.set(space.id, ());
        let mut namer = self.namers.remove(space.id).unwrap_or_else(|| Namer::new(self.tracking));
        let result = work(&mut namer);
        self.namers.set(space.id, namer);
        result
    }

    /// Names the moment at which a thread was killed, from its exit stop.
    pub fn name_last(&self, halted: &Halted) -> io::Result<()> {
        let thread = &halted.thread();
        let (space, quiet) = (thread.space(), thread.group().quiet_for().as_nanos() as u64);
        let namer = self.namers.remove(space.id).unwrap_or_else(|| Namer::new(self.tracking));
        namer.name_last(halted, &space.memory, quiet, &mut |it| self.journal.log(thread, it))?;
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

    /// Starts the count of branches afresh.
    pub fn note_rest(&self, at_rest: &AtRest) {
        self.tries_in_32_bit_code.remove(at_rest.thread().id);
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

impl Owner for Points {
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        self.tracked.copy(parent.space().id, child.space().id);
        Ok(())
    }

    fn forget(&self, thread: &Thread) {
        self.stretches.remove(thread.id);
        self.tries_in_32_bit_code.remove(thread.id);
    }

    fn forget_space(&self, space: &Space) {
        self.namers.remove(space.id);
        self.tracked.remove(space.id);
        self.costs.remove(space.id);
        self.samples.forget(space);
    }
}
