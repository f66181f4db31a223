//! Takes a call through its steps.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use linux_raw_sys::errno::{EFAULT, EINTR};
use linux_raw_sys::general::{
    __NR_clock_nanosleep, __NR_exit, __NR_pause, __NR_restart_syscall, TIMER_ABSTIME,
};
use rrpage::layout::{IMAGE, RESERVED};
use trace_format::syscalls::Wait;
use trace_format::{Addr, Event, Registers, ThreadId};

use super::families::Families;
use super::family::{Deadline, Ending, Verdict};
use super::legacy;
use super::retry::Retry;
use super::routing::Routing;
use super::stages::{Stage, Syscall};
use super::timeouts::SocketTimeouts;
use crate::procfs::ProcDir;
use crate::record::call::{
    Abandoned, Call, Remainder, TaskMemory, VSYSCALL_PAGE, abandon, before_time_stamp,
    is_in_syscall, last_fast_call, restart, rewound, sockets, writable_start,
};
use crate::record::failure::{Failure, Result};
use crate::record::journal::Journal;
use crate::record::model::{Continuation, Halted, Next, SlowPath, Thread, Turn};
use crate::record::outputs::Outputs;
use crate::record::points::Points;
use crate::record::ptrace::Tracers;
use crate::record::schedule::Scheduler;
use crate::record::seccomp::{Filters, Objection, vouch_for};
use crate::record::signals::{Disposition, Signals};
use crate::record::stats::Counters;
use crate::record::table::Table;
use crate::record::undo::Position;
use crate::tracee::{Resume, Stop, image};

pub struct Syscalls {
    families: Families,
    routing: Routing,
    timeouts: SocketTimeouts,
    journal: Rc<Journal>,
    points: Rc<Points>,
    scheduler: Rc<Scheduler>,
    signals: Rc<Signals>,
    filters: Rc<Filters>,
    tracers: Rc<Tracers>,
    outputs: Rc<Outputs>,
    counters: Rc<Counters>,
    stages: Table<ThreadId, Stage>,
}

impl Syscalls {
    #[allow(clippy::too_many_arguments, reason = "it names each owner that a call passes by")]
    pub fn new(
        families: Families,
        routing: Routing,
        timeouts: SocketTimeouts,
        journal: Rc<Journal>,
        points: Rc<Points>,
        scheduler: Rc<Scheduler>,
        signals: Rc<Signals>,
        filters: Rc<Filters>,
        tracers: Rc<Tracers>,
        outputs: Rc<Outputs>,
        counters: Rc<Counters>,
    ) -> Self {
        let stages = Table::default();
        Self {
            families,
            routing,
            timeouts,
            journal,
            points,
            scheduler,
            signals,
            filters,
            tracers,
            outputs,
            counters,
            stages,
        }
    }

    /// For a thread in a seccomp stop.
    pub fn on_entry(&self, mut halted: Halted) -> Result<Next> {
        let thread = &halted.thread();
        if let Some(Stage::Remainder(syscall, rest)) = self.stages.get(thread.id).as_deref() {
            self.timeouts.resume(&mut halted, &syscall.call)?;
            // The filters have allowed the call, and may not allow the one that makes the piece.
            halted.set_registers(&vouch_for(&rest.entering()))?;
            halted.resume_in_call()?;
            return Ok(Next::Resumed);
        }
        let live = halted.registers()?;
        if live.ip() == image::DOORBELL_RUNG {
            return self.on_doorbell(halted, &live);
        }
        let (mut turn, registers) =
            (Turn::of_running(halted)?, Registers { rax: live.orig_rax, ..live });
        let mut call = Call::new(registers.rax as u32, &registers);
        if registers.ip() < VSYSCALL_PAGE {
            thread.undo.note(Position::At(Box::new(rewound(&registers))));
        }
        call.restarted = thread.undo.take_restart();
        if call.restarted {
            if thread.undo.interrupted_call().is_some_and(|it| it.registers.rip != registers.rip) {
                return Err(Failure::must_end("the kernel did not restart an interrupted call"));
            }
            self.journal.log_registers(thread, &rewound(&registers));
        }
        if registers.is_in_32_bit_code() {
            return Err(Failure::must_end("it makes a syscall from 32-bit code"));
        }
        // Only the `syscall` instruction leaves the return address in `rcx`.
        if registers.rcx != registers.rip || registers.ip() >= VSYSCALL_PAGE {
            return self.on_legacy_entry(turn, &call);
        }
        if self.routing.try_fast_path(&mut turn, &call)? {
            return Next::resume(turn.keep());
        }
        self.counters.count_stop(call.row.name());
        self.journal.recycle(&turn);
        self.journal.log(thread, &call.enter_event());
        self.journal.log_inputs(thread, &call)?;
        self.points.samples().at_call(thread, Addr(registers.rsp));
        self.points.log_checksum(thread)?;
        if self.signals.go_before_call(thread) {
            return self.rewind(turn, &registers);
        }
        self.announce(turn, call)
    }

    /// For a thread in a syscall-exit stop.
    pub fn on_exit(&self, halted: Halted) -> Result<Next> {
        let (thread, mut live) = (&halted.thread(), halted.registers()?);
        match self.stages.remove(thread.id) {
            Some(Stage::InKernel(syscall)) => {
                self.counters.count_stop(syscall.call.row.name());
                if syscall.family.ending() == Ending::AllRegisters {
                    thread.undo.note(Position::Live);
                    return Ok(self.await_baton(halted, Stage::Returned(syscall, live.into())));
                }
                live = syscall.call.left(&live);
                if restart::has_eintr(&live)
                    && self.was_woken(thread, &syscall, Disposition::ignores_all_pending)?
                {
                    if self.timeouts.is_over(thread) {
                        live.rax = sockets::timed_out(thread.task(), &syscall.call);
                    }
                    restart::undo_eintr(thread.task(), Stop::SyscallExit, &mut live)?;
                }
                self.conclude(halted, syscall, live)
            }
            Some(Stage::Remainder(syscall, remainder)) => {
                let sum = remainder.with_piece(&live);
                if live.rax as i64 > 0 {
                    self.timeouts.start(thread);
                }
                if remainder.is_unhindered(&live)
                    || restart::has_eintr(&live) && !self.timeouts.is_over(thread)
                {
                    thread.undo.note_woken();
                } else if live.rax as i64 <= 0 {
                    return Ok(self.await_completion(halted, syscall, sum));
                }
                self.conclude(halted, syscall, sum)
            }
            _ => Err(Failure::UnknownState(
                thread.task(),
                "a syscall ended that had not begun".into(),
            )),
        }
    }

    /// For a thread that has waited in the middle of a call, and now has the baton.
    pub fn go_on(&self, turn: Turn) -> Result<Next> {
        match self.stages.remove(turn.thread().id) {
            Some(Stage::Traced(call)) => self.obey_tracer(turn, *call),
            Some(Stage::Entered(syscall)) => self.begin(turn, syscall),
            Some(Stage::Returned(syscall, registers)) => self.complete(turn, *syscall, &registers),
            Some(Stage::Abandoned(registers)) => self.rewind(turn, &registers),
            _ => Err(Failure::must_end("it waited for a call that it is not in")),
        }
    }

    /// Moves a thread that has stopped in `rrpage` back to the program's site, and brings it to rest
    /// before or after its call. It stays in the stop that it is in.
    pub fn take_over(&self, mut halted: Halted, live: &Registers) -> Result<Next> {
        let (thread, group) = (&halted.thread(), halted.thread().group());
        if before_time_stamp(&thread.slot, live).is_some() {
            return Err(Failure::must_end("it has faulted as it read the time stamp counter"));
        }
        thread.slot.needs_help.store(false, SeqCst);
        group.wake_holder();
        self.timeouts.take_over(thread);
        let abandoned = abandon(&thread.slot, &thread.space().slot.log, live);
        if !matches!(abandoned, Abandoned::Returned(..)) {
            self.outputs.unlock(thread);
        }
        match abandoned {
            Abandoned::Fresh(call) => {
                let turn = Turn::of_running(halted)?;
                self.journal.log(thread, &call.enter_event());
                self.rewind(turn, &call.registers)
            }
            Abandoned::Entered(call) => {
                Ok(self.await_baton(halted, Stage::Abandoned(call.registers.into())))
            }
            // No signal has stopped it, so a sibling took the one that woke it. Skipping the doorbell's
            // call takes it to an exit stop, where that is undone as for a slow call.
            Abandoned::Returned(call, registers)
                if live.ip() == image::DOORBELL_RUNG
                    && registers.rax as i64 == -i64::from(EINTR)
                    && is_in_syscall(live) =>
            {
                thread.undo.note(Position::Returned(call.clone().into(), registers.into()));
                thread.undo.note_woken();
                halted.set_registers(&registers)?;
                if halted.stop_standing_in() {
                    self.stages.set(thread.id, Stage::InKernel(self.syscall(thread, call)));
                    return self.on_exit(halted);
                }
                self.enter_kernel(halted, self.syscall(thread, call))
            }
            Abandoned::Returned(call, registers) => {
                self.conclude(halted, self.syscall(thread, call), registers)
            }
            Abandoned::Done(registers) => {
                Ok(Next::Proceed(Turn::of_running(halted)?.rest_with(&registers)?))
            }
        }
    }

    /// Like [`Self::take_over`], for a thread that the recorder has interrupted. A call that this has
    /// cut short goes on afterwards.
    pub fn take_over_undisturbed(
        &self,
        halted: Halted,
        stop: Stop,
        mut live: Registers,
    ) -> Result<Next> {
        if live.ip() == image::RECORD_RETURNED {
            halted.thread().undo.note_woken();
            restart::undo_eintr(halted.task(), stop, &mut live)?;
        }
        self.take_over(halted, &live)
    }

    /// Lets a thread go on from a stop that it would not have had natively.
    pub fn resume_undisturbed(
        &self,
        halted: Halted,
        stop: Stop,
        mut live: Registers,
    ) -> Result<Next> {
        let thread = &halted.thread();
        thread.undo.take_woken();
        if live.ip() == image::RECORD_RETURNED && is_in_syscall(&live) {
            let mut call = last_fast_call(&thread.slot);
            call.kernel_args = live.syscall_args();
            if Remainder::of(thread.task(), &call, &live)?.is_some()
                || self.has_ended_early(thread, &call, &live)
            {
                thread.undo.note_woken();
                return self.take_over(halted, &live);
            }
            if restart::has_eintr(&live) && sockets::timeout_of(thread.task(), &call).is_some() {
                // Only on the slow path can the wait be ended on time.
                restart::undo_eintr(thread.task(), stop, &mut live)?;
                return self.take_over(halted, &live);
            }
            if restart::has_eintr(&live) {
                // `rrpage` has read the clock of the thread's own time namespace.
                let ahead =
                    thread.task().proc().monotonic_offset() - ProcDir::own().monotonic_offset();
                let began = thread.slot.wait_began.load(Relaxed).wrapping_sub(ahead as u64);
                restart::shorten_timeout(thread.task(), &mut call, began, thread.slot.spare())?;
                live.set_syscall_args(call.kernel_args);
            }
        }
        self.undo_eintr(&halted, stop, live)?;
        Next::resume(halted)
    }

    /// For a thread that the recorder's interrupt or an ignored signal has stopped outside any slow call.
    pub fn undo_eintr(&self, halted: &Halted, stop: Stop, mut live: Registers) -> io::Result<()> {
        let thread = halted.thread();
        thread.undo.take_woken();
        if restart::undo_eintr(thread.task(), stop, &mut live)? {
            halted.set_registers(&live)?;
            if !IMAGE.contains(live.ip()) {
                thread.undo.expect_restart();
            }
        }
        Ok(())
    }

    pub fn is_finishing_write(&self, thread: &Thread) -> bool {
        self.stages.get(thread.id).is_some_and(|stage| matches!(*stage, Stage::Remainder(..)))
    }

    /// Makes a write that was being finished return what it has written so far.
    pub fn cut_write_short(&self, halted: Halted) -> Result<Next> {
        match self.stages.remove(halted.thread().id) {
            Some(Stage::Remainder(syscall, rest)) => {
                Ok(self.await_completion(halted, syscall, rest.without_piece()))
            }
            _ => Err(Failure::must_end("it was finishing no write")),
        }
    }

    /// For the call in which a thread was killed. It never returns, but the kernel may have done its work.
    /// `is_watched` says that it has the baton, and shares memory with a process that lives on. Returns
    /// whether replay will make all the stores that it has made.
    pub fn log_last_call(&self, halted: &Halted, is_watched: bool) -> Result<bool> {
        let (thread, live) = (&halted.thread(), halted.registers()?);
        let mut is_replayed = false;
        let unlogged = match self.stages.remove(thread.id) {
            Some(Stage::Returned(syscall, registers)) => Some((syscall, *registers)),
            Some(Stage::InKernel(syscall)) => Some((syscall, live)),
            Some(Stage::Remainder(syscall, rest)) if is_in_syscall(&live) => {
                Some((syscall, rest.with_piece(&live)))
            }
            Some(Stage::Remainder(syscall, rest)) => Some((syscall, rest.without_piece())),
            Some(Stage::Traced(_) | Stage::Entered(_) | Stage::Abandoned(_)) => None,
            None => {
                let returned = match &*thread.undo.position() {
                    // It was killed while the recorder was dealing with the call's end.
                    Position::Returned(call, registers) => Some(((**call).clone(), **registers)),
                    Position::InCall(call) => Some(((**call).clone(), live)),
                    _ if !IMAGE.contains(live.ip()) => None,
                    _ => {
                        let abandoned = abandon(&thread.slot, &thread.space().slot.log, &live);
                        is_replayed = is_watched && self.catch_up(thread, &abandoned)?;
                        match abandoned {
                            Abandoned::Returned(call, registers) => Some((call, registers)),
                            _ => None,
                        }
                    }
                };
                returned.map(|(call, registers)| (self.syscall(thread, call), registers))
            }
        };
        if let Some((mut syscall, registers)) = unlogged.filter(|(_, it)| it.rax as i64 >= 0) {
            syscall.family.after_death(halted, &syscall.call, registers.rax)?;
        }
        self.outputs.unlock(thread);
        Ok(is_replayed)
    }

    /// Logs what a fast call has done to memory before its thread was killed, if that is known.
    fn catch_up(&self, thread: &Thread, abandoned: &Abandoned) -> io::Result<bool> {
        match abandoned {
            Abandoned::Fresh(call) => self.journal.log(thread, &call.enter_event()),
            // One that fails may have written part of its outputs in place.
            Abandoned::Returned(_, registers) if (registers.rax as i64) < 0 => return Ok(false),
            Abandoned::Returned(call, registers) => {
                self.collect_outputs(thread, call, registers.rax as i64)?;
            }
            Abandoned::Entered(_) | Abandoned::Done(_) => {}
        }
        Ok(true)
    }

    /// For a thread that was found in a call, which began at this time and which the kernel may restart.
    pub fn note_wait(&self, thread: &Thread, began: u64) {
        thread.slot.wait_began.store(began, Relaxed);
        self.timeouts.backdate(thread, Duration::from_nanos(restart::now().saturating_sub(began)));
    }

    /// For a thread whose `exec` has succeeded.
    pub fn note_exec(&self, thread: &Thread) {
        self.stages.remove(thread.id);
        self.families.note_exec(thread);
        thread.set_slow_path(SlowPath::UserDispatch, false);
    }

    pub fn tick(&self, now: Instant) {
        self.timeouts.tick(now);
    }

    pub fn forget(&self, thread: &Thread) {
        self.timeouts.forget(thread);
        self.stages.remove(thread.id);
        self.outputs.unlock(thread);
        self.families.forget(thread);
    }

    fn on_doorbell(&self, halted: Halted, live: &Registers) -> Result<Next> {
        if halted.thread().slot.needs_help.load(SeqCst) {
            self.counters.count_stop("full log");
            return self.take_over(halted, live);
        }
        // It has passed the baton to a stopped thread, which the main loop now finds.
        self.counters.count_stop("handoff");
        Next::resume(halted)
    }

    fn on_legacy_entry(&self, mut turn: Turn, made: &Call) -> Result<Next> {
        self.counters.count_stop("legacy syscall");
        self.journal.recycle(&turn);
        if made.registers.ip() >= VSYSCALL_PAGE {
            self.journal.log(&turn.thread(), &made.enter_event());
            let call = legacy::leave_vsyscall_page(&mut turn, &made.registers)?;
            return self.announce(turn, call);
        }
        let call = legacy::translate(&self.journal, &turn, &made.registers)?;
        if self.signals.go_before_call(&turn.thread()) {
            return self.rewind(turn, &made.registers);
        }
        legacy::enter_equivalent(&mut turn, &call)?;
        self.announce(turn, call)
    }

    /// Puts a thread back before the call that it has entered with `registers`.
    fn rewind(&self, turn: Turn, registers: &Registers) -> Result<Next> {
        let (thread, registers) = (turn.thread(), rewound(registers));
        thread.slot.has_declined.store(true, Relaxed);
        self.outputs.unlock(&thread);
        self.journal.log_registers(&thread, &registers);
        Ok(Next::Proceed(turn.rest_with(&registers)?))
    }

    /// Ends a call that the thread has entered with `registers`, without the kernel's seeing it.
    fn skip(&self, turn: Turn, registers: &Registers, result: i64) -> Result<Next> {
        let thread = turn.thread();
        let turn = turn.rest_with(&Registers { rax: result as u64, ..*registers })?;
        thread.undo.cancel_restart();
        self.outputs.unlock(&thread);
        self.journal.log(&thread, &Event::Return(result));
        Ok(Next::Proceed(turn))
    }

    fn announce(&self, mut turn: Turn, call: Call) -> Result<Next> {
        if let Some(result) = self.filters.dispatch_to_user(&mut turn, &call)? {
            return self.skip(turn, &call.registers, result);
        }
        self.tracers.note_call(&turn.thread(), &call);
        self.show_to_tracer(turn, call)
    }

    fn show_to_tracer(&self, turn: Turn, call: Call) -> Result<Next> {
        let thread = &turn.thread();
        let Some(resumed) = self.tracers.hold_at_call(thread, &call) else {
            return self.judge(turn, call);
        };
        self.stages.set(thread.id, Stage::Traced(call.into()));
        Ok(Next::After(resumed, Continuation::Syscall(turn.release())))
    }

    /// The tracer may have put another call in this one's place, or none.
    fn obey_tracer(&self, turn: Turn, call: Call) -> Result<Next> {
        let Some(changed) = self.tracers.take_changes(&turn)? else {
            return self.show_to_tracer(turn, call);
        };
        if !is_in_syscall(&changed) {
            return self.skip(turn, &changed, changed.rax as i64);
        }
        let registers = Registers { rax: changed.orig_rax, ..changed };
        turn.thread().undo.note(Position::At(rewound(&registers).into()));
        turn.set_registers(&registers)?;
        self.show_to_tracer(turn, Call::new(registers.rax as u32, &registers))
    }

    fn judge(&self, mut turn: Turn, mut call: Call) -> Result<Next> {
        let thread = &turn.thread();
        if matches!(call.wait, Wait::Always | Wait::UntilReadable) {
            // A signal must be able to end the wait.
            thread.undo.signals().restore_mask(&turn)?;
        }
        // The filters have allowed the call that this resumes.
        if call.number == __NR_restart_syscall {
            if let Some(mut interrupted) = thread.undo.interrupted_call() {
                interrupted.registers = call.registers;
                let halted = self.scheduler.enter_call(turn, &interrupted, false);
                return self.enter_kernel(halted, self.syscall(thread, interrupted));
            }
        } else if let Some(objection) = self.filters.judge(&mut turn, &call)? {
            match objection {
                Objection::Return(result) => return self.skip(turn, &call.registers, result),
                Objection::Killed => return Err(Failure::Died),
                Objection::Notify => {
                    return Err(Failure::must_end("its seccomp filter hands a call to a listener"));
                }
                Objection::KillThread => {
                    let exiting =
                        Registers { orig_rax: __NR_exit.into(), rdi: 0, ..call.registers };
                    turn.set_registers(&exiting)?;
                    call = Call::new(__NR_exit, &exiting);
                }
            }
        }
        self.begin(turn, self.syscall(thread, call))
    }

    fn begin(&self, mut turn: Turn, mut syscall: Box<Syscall>) -> Result<Next> {
        let (thread, call) = (&turn.thread(), &mut syscall.call);
        self.families.completions().forward(&mut turn)?;
        match syscall.family.before(&mut turn, call)? {
            Verdict::Run => {}
            Verdict::Return(result) => return self.skip(turn, &call.registers, result),
            Verdict::Join(group) => {
                let halted = self.scheduler.groups().merge_into(turn, &group);
                return Ok(self.await_baton(halted, Stage::Entered(syscall)));
            }
            Verdict::Await(pending) => {
                self.stages.set(thread.id, Stage::Entered(syscall));
                return Ok(Next::After(pending, Continuation::Syscall(turn.release())));
            }
            Verdict::Hold(pending) => {
                self.stages.set(thread.id, Stage::Entered(syscall));
                return Ok(Next::After(pending, Continuation::Syscall(turn.keep())));
            }
            Verdict::Sleep(deadline) => return self.sleep(turn, syscall, deadline),
            Verdict::Later => {
                self.outputs.unlock(thread);
                let deadline = Retry::deadline(&turn)?;
                syscall.family = Box::new(Retry);
                return self.sleep(turn, syscall, Some(deadline));
            }
        }
        let space = thread.space();
        if call.wait != Wait::Never
            && (thread.group().size() > 1 || space.slot.maps_shared.load(Relaxed))
        {
            call.redirect_outputs(&mut turn, thread.slot.scratch(), &space.large_scratch)?;
        } else {
            call.leave_outputs_in_place(thread.task())?;
        }
        if call.restarted {
            self.timeouts.resume(&mut turn, call)?;
            let began = thread.slot.wait_began.load(Relaxed);
            restart::shorten_timeout(thread.task(), call, began, thread.slot.spare())?;
        } else {
            self.timeouts.start(thread);
            thread.slot.wait_began.store(restart::now(), Relaxed);
        }
        let needs_vouching = self.filters.needs_vouching(thread, call);
        if call.kernel_args != call.args || needs_vouching {
            let mut registers = call.registers;
            registers.set_syscall_args(call.kernel_args);
            turn.set_registers(&if needs_vouching { vouch_for(&registers) } else { registers })?;
        }
        let halted = self.scheduler.enter_call(turn, call, self.outputs.is_writing(thread));
        self.enter_kernel(halted, syscall)
    }

    fn sleep(
        &self,
        turn: Turn,
        mut syscall: Box<Syscall>,
        deadline: Option<Deadline>,
    ) -> Result<Next> {
        let (thread, call) = (&turn.thread(), &mut syscall.call);
        thread.undo.signals().restore_mask(&turn)?;
        (call.is_emulated, call.wait) = (true, Wait::Always);
        let mut registers = Registers { orig_rax: __NR_pause.into(), ..call.registers };
        if let Some(Deadline { clock, time }) = deadline {
            registers.orig_rax = __NR_clock_nanosleep.into();
            registers.set_syscall_args([clock.into(), TIMER_ABSTIME.into(), time.0, 0, 0, 0]);
        }
        turn.set_registers(&vouch_for(&registers))?;
        self.enter_kernel(turn.release(), syscall)
    }

    fn enter_kernel(&self, halted: Halted, syscall: Box<Syscall>) -> Result<Next> {
        let thread = halted.thread();
        halted.resume_into(Resume::ToSyscallExit, Position::InCall(syscall.call.clone().into()))?;
        thread.undo.cancel_restart();
        let signals_before = self.signals.taken_by_process(&thread);
        self.stages.set(thread.id, Stage::InKernel(Syscall { signals_before, ..*syscall }.into()));
        Ok(Next::Resumed)
    }

    /// Completes a call that the kernel has left with these registers, or writes more of it first.
    fn conclude(&self, halted: Halted, mut syscall: Box<Syscall>, left: Registers) -> Result<Next> {
        let (thread, call) = (&halted.thread(), Box::new(syscall.call.clone()));
        thread.undo.note(Position::Returned(call.clone(), left.into()));
        let must_rest = self.signals.awaits_rest(thread) || self.scheduler.is_job_stopped(thread);
        if !must_rest
            && let Some((remainder, piece)) = Remainder::of(thread.task(), &call, &left)?
            && self.was_woken(thread, &syscall, Disposition::has_pending)?
            && self.filters.allow(thread, &call)
        {
            halted.set_registers(&piece)?;
            halted.resume_into(
                Resume::Continue,
                Position::Remainder(call, remainder.clone().into()),
            )?;
            syscall.signals_before = self.signals.taken_by_process(thread);
            self.stages.set(thread.id, Stage::Remainder(syscall, remainder.into()));
            return Ok(Next::Resumed);
        }
        syscall.call.has_ended_early = !must_rest
            && self.has_ended_early(thread, &call, &left)
            && self.was_woken(thread, &syscall, Disposition::ignores_all_pending)?;
        Ok(self.await_completion(halted, syscall, left))
    }

    /// A wait for a ring's completions has no error to show for it when it is woken.
    fn has_ended_early(&self, thread: &Thread, call: &Call, left: &Registers) -> bool {
        let rings = self.families.completions().rings();
        is_in_syscall(left) && rings.has_ended_early(thread.task(), call, left.rax as i64)
    }

    /// Whether it is only tracing that has woken a thread in its call. `by_signals` says whether the
    /// signals that are pending for it show so.
    fn was_woken(
        &self,
        thread: &Thread,
        syscall: &Syscall,
        by_signals: fn(crate::tracee::Task) -> io::Result<bool>,
    ) -> io::Result<bool> {
        Ok(thread.undo.take_woken()
            || by_signals(thread.task())?
            || self.signals.sibling_took_one(thread, syscall.signals_before)?)
    }

    fn await_completion(&self, halted: Halted, syscall: Box<Syscall>, left: Registers) -> Next {
        let undo = &halted.thread().undo;
        undo.take_woken();
        undo.note(Position::Returned(syscall.call.clone().into(), left.into()));
        self.await_baton(halted, Stage::Returned(syscall, left.into()))
    }

    fn await_baton(&self, halted: Halted, stage: Stage) -> Next {
        self.stages.set(halted.thread().id, stage);
        Next::WithBaton(Continuation::Syscall(halted))
    }

    fn complete(&self, mut turn: Turn, syscall: Syscall, left: &Registers) -> Result<Next> {
        let (thread, Syscall { call, mut family, .. }) = (&turn.thread(), syscall);
        if family.ending() == Ending::AllRegisters {
            family.after(&mut turn, &call, 0)?;
            self.journal.log_all_registers(&turn, left)?;
            return Ok(Next::Proceed(turn.rest_with(left)?));
        }
        let result = self.collect_outputs(thread, &call, left.rax as i64)?;
        let result = match thread.undo.promised() {
            Some(promised) => promised,
            None => family.amend(&mut turn, &call, result)?,
        };
        family.after(&mut turn, &call, result)?;
        if !self.outputs.is_writing(thread) {
            self.journal.log_sent(thread, &call, result)?;
        }
        self.journal.log(thread, &Event::Return(result));
        self.outputs.unlock(thread);
        if family.ending() == Ending::ResultAndRegisters {
            self.journal.log_registers(thread, &call.returning(left, result));
        }
        let lease = call.large_scratch();
        let mut turn = turn.rest_after_call(&thread.undo.end_call(call, left, result))?;
        // Until now, a failure would have had the outputs delivered again.
        if let Some((lease, bytes)) = lease.zip(u64::try_from(result).ok()) {
            lease.finish(&mut turn, bytes)?;
        }
        Ok(Next::Proceed(turn))
    }

    /// Puts a finished call's outputs in place and logs them. Returns the result for the program.
    fn collect_outputs(&self, thread: &Thread, call: &Call, kernel_result: i64) -> io::Result<i64> {
        let mut memory = TaskMemory::new(thread.task());
        let (mut spans, result) = call.deliver_outputs(kernel_result, &mut memory);
        let tried = memory.finish()?;
        let faulted = result == -i64::from(EFAULT);
        if faulted {
            spans.extend(tried.into_iter().filter(|span| !RESERVED.contains(span.start)));
        }
        for span in spans {
            let span = if faulted { writable_start(thread.task(), span)? } else { span };
            self.journal.log_memory(thread, span)?;
        }
        Ok(result)
    }

    fn syscall(&self, thread: &Thread, call: Call) -> Box<Syscall> {
        let (family, signals_before) =
            (self.families.of(&call), self.signals.taken_by_process(thread));
        Box::new(Syscall { call, family, signals_before })
    }
}
