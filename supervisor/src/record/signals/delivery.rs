//! Defers signals, and delivers them.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use linux_raw_sys::general::SA_RESETHAND;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use trace_format::{Addr, Bytes, Event, ProcessId, Registers, Span, ThreadId};

use super::deferral::{Deferral, TIMERS};
use super::disposition::Disposition;
use super::init;
use super::stopped_timers::StoppedTimers;
use crate::record::journal::Journal;
use crate::record::model::{AtRest, Halted, Next, Owner, Process, SlowPath, Thread, Threads, Turn};
use crate::record::points::Points;
use crate::record::stops::Stops;
use crate::record::table::Table;
use crate::record::trapping::forced;
use crate::record::undo::Action;
use crate::tracee::{Signal, SignalInfo, Task};

/// How long a signal waits for a syscall, besides the allowance for the cost of a point.
const LEAST_WAIT: Duration = Duration::from_millis(1);

pub struct Signals {
    threads: Rc<Threads>,
    stops: Rc<Stops>,
    journal: Rc<Journal>,
    points: Rc<Points>,
    deferrals: Table<ThreadId, Deferral>,
    /// The threads that have been owed a signal since the last tick.
    owed: Table<ThreadId, Rc<Thread>>,
    /// The signal of the delivery stop that a thread is held in, on its way to rest.
    arrived: Table<ThreadId, SignalInfo>,
    /// The threads that were given a fatal signal, and run no further.
    doomed: Table<ThreadId, ()>,
    /// The threads that have been sent round once more with a fatal signal kept for them.
    reprieved: Table<ThreadId, ()>,
    stopped_timers: Table<ProcessId, StoppedTimers>,
}

impl Signals {
    pub fn new(
        threads: Rc<Threads>,
        stops: Rc<Stops>,
        journal: Rc<Journal>,
        points: Rc<Points>,
    ) -> Self {
        let (deferrals, owed, arrived, doomed, reprieved, stopped_timers) = Default::default();
        Self {
            threads,
            stops,
            journal,
            points,
            deferrals,
            owed,
            arrived,
            doomed,
            reprieved,
            stopped_timers,
        }
    }

    /// For each signal that a thread stops for.
    pub fn count(&self, thread: &Thread, info: &SignalInfo) {
        thread.space().slot.signals_taken.fetch_add((!info.is_fault()).into(), Relaxed);
    }

    /// How many signals the threads of its address space have taken, faults aside.
    pub fn taken_in_space(&self, thread: &Thread) -> u64 {
        thread.space().slot.signals_taken.load(Relaxed)
    }

    /// Whether its process has taken a signal since the count was `before`. The kernel wakes one
    /// thread for a process's signal, but any that comes by may take it.
    pub fn sibling_took_one(&self, thread: &Thread, before: u64) -> io::Result<bool> {
        let is_sibling =
            |task| self.threads.get(task).is_some_and(|it| it.process == thread.process);
        Ok(self.taken_in_space(thread) != before || self.stops.has_signal_for(is_sibling)?)
    }

    /// What a signal that has just reached a thread would do to it.
    pub fn note_arrival(&self, thread: &Thread, info: &SignalInfo) -> io::Result<Disposition> {
        let disposition = Disposition::of(info, thread.task())?;
        self.deferrals.row(thread.id).note_arrival(info.signal(), disposition);
        Ok(disposition)
    }

    /// Keeps the signal of the thread's present stop, for delivery as soon as the thread is at rest.
    pub fn keep_for_rest(&self, thread: &Thread, info: SignalInfo) {
        self.arrived.set(thread.id, info);
    }

    /// The signal that is kept, unless the thread has blocked it since it arrived.
    pub fn kept_unblocked(&self, thread: &Thread) -> Option<Signal> {
        let blocked = thread.undo.signals().program_mask().unwrap_or(0);
        Some(self.arrived.get(thread.id)?.signal()).filter(|signal| signal.bit() & blocked == 0)
    }

    pub fn take_kept(&self, thread: &Thread) -> Option<SignalInfo> {
        self.arrived.remove(thread.id)
    }

    pub fn has_any_kept(&self) -> bool {
        self.arrived.count() != 0
    }

    pub fn has_kept(&self, thread: &Thread) -> bool {
        self.arrived.get(thread.id).is_some()
    }

    /// The signal that is kept for the thread, if that is going to kill its process.
    pub fn kept_fatal(&self, thread: &Thread) -> Option<Signal> {
        self.reprieved.get(thread.id).and(self.arrived.get(thread.id)).map(|info| info.signal())
    }

    /// Whether a signal is waiting for the thread to come to rest.
    pub fn awaits_rest(&self, thread: &Thread) -> bool {
        self.arrived.get(thread.id).is_some() || self.deadline(thread).is_some()
    }

    /// When a point is to be named for the thread's deferred signals.
    pub fn deadline(&self, thread: &Thread) -> Option<Instant> {
        self.deferrals
            .get(thread.id)?
            .deadline()
            .filter(|_| !thread.undo.signals().is_carrier_sent())
    }

    /// Whether a tick has waited long enough for a thread that makes fast calls.
    pub fn is_tick_due(&self, thread: &Thread) -> bool {
        thread.slot.holds_tick.load(SeqCst)
            && self.deadline(thread).is_some_and(|due| due <= Instant::now())
    }

    /// The threads whose deferred signals have a deadline.
    pub fn deadlines(&self) -> Vec<(Rc<Thread>, Instant)> {
        let waiting = self.owed.select(|_, thread| Some(thread.clone()));
        for thread in waiting.iter().filter(|it| it.undo.signals().owed() == 0) {
            self.owed.remove(thread.id);
        }
        waiting
            .into_iter()
            .filter_map(|it| self.deadline(&it).map(|deadline| (it, deadline)))
            .filter(|(it, _)| it.undo.signals().owed() != 0)
            .collect()
    }

    /// Delivers or defers a signal that has found a thread in the program's code.
    pub fn receive(&self, turn: Turn, info: SignalInfo, registers: &Registers) -> io::Result<Next> {
        let thread = &turn.thread();
        let (halted, awaits_progress) = match turn.still_at_rest(registers) {
            Ok(turn) if self.deferrals.row(thread.id).would_starve(&info) => {
                (turn.keep().into_halted(), true)
            }
            Ok(turn) => return self.deliver(turn, info),
            Err(turn) => (turn.keep(), false),
        };
        let (held, deadline) =
            (thread.undo.signals(), Instant::now() + self.points.patience(thread, LEAST_WAIT));
        self.deferrals.row(thread.id).wait_until(deadline, awaits_progress);
        self.block_others(&halted, held.owed() | info.signal().bit())?;
        halted.resume()?;
        if !(awaits_progress && held.owed() & info.signal().bit() != 0) {
            held.owe(info);
        }
        self.owed.set(thread.id, thread.clone());
        Ok(Next::Resumed)
    }

    /// If the thread has stopped to get a deferred signal back, gives that signal.
    pub fn unload_carrier(
        &self,
        halted: &Halted,
        info: &SignalInfo,
    ) -> io::Result<Option<SignalInfo>> {
        let thread = halted.thread();
        let real = thread.undo.signals().unload_carrier(halted, info)?;
        if real.is_some() && thread.undo.signals().owed() == 0 {
            self.deferrals.row(thread.id).end();
        }
        Ok(real)
    }

    /// Gives a thread the signal of the delivery stop that it is in, once any tracer has seen it.
    pub fn deliver(&self, turn: Turn<AtRest>, info: SignalInfo) -> io::Result<Next> {
        if !turn.thread().is_traced() {
            return self.deliver_now(turn, info);
        }
        self.keep_for_rest(&turn.thread(), info);
        Ok(Next::Proceed(turn))
    }

    pub fn deliver_now(&self, turn: Turn<AtRest>, info: SignalInfo) -> io::Result<Next> {
        let (thread, signal) = (&turn.thread(), info.signal());
        // A tracer may have changed it.
        if turn.signal_info()? != info {
            turn.set_signal_info(&info)?;
        }
        let mask = thread.undo.signals().restore_mask(&turn)?;
        let is_blocked = mask.is_some_and(|mask| mask & signal.bit() != 0);
        // Only now is the disposition sure to stay as it is.
        let disposition = Disposition::of(&info, thread.task())?;
        let is_stale = self.deferrals.row(thread.id).is_stale_tick(&info, disposition)
            || disposition == Disposition::Kill
                && self.stopped_timers.row(thread.process.id).sent(&info);
        let is_dropped = !is_blocked && (is_stale || disposition == Disposition::Ignore);
        if is_blocked || is_dropped || disposition == Disposition::Stop {
            // No handler runs. The kernel queues a blocked signal again.
            self.block_others_if_deferring(&turn)?;
            turn.run().resume_with(if is_dropped { Signal(0) } else { signal })?;
            return Ok(Next::Resumed);
        }

        let fatal = disposition == Disposition::Kill;
        if self.reprieved.remove(thread.id).is_none() && fatal {
            // Other owners get a last look at the process.
            self.reprieved.set(thread.id, ());
            self.keep_for_rest(thread, info);
            return Ok(Next::Proceed(turn));
        }
        let registers = turn.registers()?;
        thread.space().note_resting_place(registers.ip());
        self.journal.log_registers(thread, &registers);
        if fatal {
            self.points.samples().at_fatal_signal(thread, Addr(registers.rsp));
        }
        self.points.log_checksum(thread)?;
        self.journal.log(thread, &Event::Signal { signal: signal.0, fatal, info: Bytes(&info.0) });
        if fatal && init::survives(thread.task(), &info)? {
            let registers = init::raising_again(&turn, &info)?;
            thread.undo.move_to(&turn, &registers)?;
            turn.run().detach()?;
            return Ok(Next::Gone(thread.clone(), signal.0.into()));
        } else if fatal {
            if !thread.undo.process().is_dumpable() {
                forbid_core(thread.task());
            }
            self.doomed.set(thread.id, ());
            turn.run().resume_with(signal)?;
        } else {
            turn.keep().step_into_handler(signal)?;
            thread.undo.cancel_restart();
            self.note_progress(thread);
        }
        Ok(Next::Resumed)
    }

    /// For a thread that has stopped at the first instruction of the handler for `signal`.
    pub fn log_handler_entry(
        &self,
        turn: Turn,
        signal: Signal,
        registers: &Registers,
    ) -> io::Result<Turn<AtRest>> {
        let thread = &turn.thread();
        let action = thread.undo.process().trap_action(signal);
        if action.flags & u64::from(SA_RESETHAND) != 0 {
            thread
                .undo
                .process()
                .note_action(signal, Action { handler: Action::SIG_DFL, ..action });
        }
        self.journal.log_memory(thread, frame(thread.task(), Addr(registers.rsp))?)?;
        self.journal.log_all_registers(&turn, registers)?;
        forced::note_signal_mask(&turn)?;
        turn.rest_with(&registers.normalized())
    }

    /// Raises a signal as a real trap does: it kills a thread that blocks or ignores it. It goes ahead
    /// of all others, once the thread is at rest.
    pub fn force(&self, turn: &mut Turn, info: SignalInfo, always_fatal: bool) -> io::Result<()> {
        let (thread, signal) = (&turn.thread(), info.signal());
        thread.undo.signals().restore_mask(turn)?;
        let is_ignored = thread.undo.process().trap_action(signal).handler == Action::SIG_IGN;
        if always_fatal || is_ignored || forced::is_blocked(thread, signal) {
            forced::install_action(turn, thread, signal, Action::default())?;
            turn.set_signal_mask(turn.signal_mask()? & !signal.bit())?;
        }
        thread.undo.signals().owe_first(info);
        self.owed.set(thread.id, thread.clone());
        self.deferrals.row(thread.id).make_due();
        Ok(())
    }

    /// Whether deferred signals are to be delivered before the call that the thread has entered.
    pub fn go_before_call(&self, thread: &Thread) -> bool {
        let mut deferral = self.deferrals.row(thread.id);
        let is_due = deferral.is_due();
        deferral.note_progress();
        is_due
    }

    /// Makes a thread stop for its next deferred signal as soon as it is resumed, if that is due.
    pub fn prepare_to_run(&self, at_rest: &AtRest) -> io::Result<()> {
        let thread = at_rest.thread();
        let held = thread.undo.signals();
        self.block_others_if_deferring(at_rest)?;
        let (Some(mask), 1..) = (held.program_mask(), held.owed()) else { return Ok(()) };
        let mut deferral = self.deferrals.row(thread.id);
        if deferral.could_be_hurried() {
            // A signal that a call raises or unblocks has to arrive before that call returns, and
            // the deferred ones come before it.
            let [own, shared] = at_rest.status_masks(["SigPnd", "ShdPnd"])?;
            if (own | shared) & !(mask | held.owed() | TIMERS) != 0 {
                deferral.hurry();
            }
        }
        if deferral.is_due() { held.send_carrier(at_rest) } else { Ok(()) }
    }

    /// The thread has run some of the program's code, outside any return from a handler.
    pub fn note_progress(&self, thread: &Thread) {
        self.deferrals.row(thread.id).note_progress();
    }

    pub fn note_handler_return(&self, thread: &Thread) {
        self.deferrals.row(thread.id).note_handler_return();
    }

    pub fn note_timer_setting(&self, thread: &Thread, stops: bool) {
        self.deferrals.row(thread.id).note_timer_setting(stops);
    }

    /// For a POSIX timer that has just been stopped or started.
    pub fn note_posix_timer(&self, thread: &Thread, id: i32, is_stopped: bool) -> io::Result<()> {
        let handled = is_stopped.then(|| thread.task().status_masks(["SigCgt"])).transpose()?;
        self.stopped_timers.row(thread.process.id).note(id, handled.map(|[mask]| mask));
        Ok(())
    }

    pub fn is_doomed(&self, thread: &Thread) -> bool {
        self.doomed.get(thread.id).is_some()
    }

    fn block_others_if_deferring(&self, halted: &Halted) -> io::Result<()> {
        self.block_others(halted, halted.thread().undo.signals().owed())
    }

    /// Gives the thread the mask and the path that suit the signals that it is `owed`.
    fn block_others(&self, halted: &Halted, owed: u64) -> io::Result<()> {
        let thread = halted.thread();
        let held = thread.undo.signals();
        let only_ticks = owed != 0 && self.deferrals.row(thread.id).lets_thread_run();
        thread.slot.holds_tick.store(only_ticks, SeqCst);
        thread.set_slow_path(SlowPath::HoldsSignals, owed != 0 && !only_ticks);
        match owed {
            0 => held.restore_mask(halted).map(drop),
            _ if only_ticks => held.block(halted, owed & !Signal::FAULTS),
            _ => held.block_all(halted),
        }
    }
}

impl Owner for Signals {
    fn forget(&self, thread: &Thread) {
        self.deferrals.remove(thread.id);
        self.owed.remove(thread.id);
        self.arrived.remove(thread.id);
        self.doomed.remove(thread.id);
        self.reprieved.remove(thread.id);
    }

    fn forget_process(&self, process: Process) {
        self.stopped_timers.remove(process.id);
    }
}

/// For a process that only believes that it is not dumpable. A limit of one byte also stops a core that
/// would go to a pipe. If that is over the hard limit, no core is written to a file anyway.
fn forbid_core(task: Task) {
    let limit = Rlimit { current: Some(1), maximum: Some(1) };
    let _ = prlimit(Pid::from_raw(task.0), Resource::Core, limit);
}

/// The extent of the signal frame at `rsp`: an `rt_sigframe`, and above it the saved FPU state.
fn frame(task: Task, rsp: Addr) -> io::Result<Span> {
    /// `rt_sigframe.uc.uc_mcontext.fpstate`.
    const FPSTATE: u64 = 8 + 40 + 184;
    /// `_fpstate.sw_reserved`, which holds a magic number and the state's whole size.
    const SOFTWARE_BYTES: u64 = 464;
    const XSTATE_MAGIC: u32 = 0x4650_5853;
    const FXSAVE_SIZE: u32 = 512;

    let state = Addr(task.read_value(rsp + FPSTATE)?);
    let [magic, size]: [u32; 2] = task.read_value(state + SOFTWARE_BYTES)?;
    let size = if magic == XSTATE_MAGIC { size } else { FXSAVE_SIZE };
    Ok(Span::between(rsp, state + size.into()))
}
