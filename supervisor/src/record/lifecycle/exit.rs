//! A thread's end, and the kernel's last writes for it.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::Result;
use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};
use rrpage::record::Holder;
use trace_format::syscalls::{Handler, Wait};
use trace_format::{Addr, Bytes, Event, Span};
use zerocopy::IntoBytes;

use crate::points::{Pagemap, writable_mappings};
use crate::record::model::{Next, State, Thread};
use crate::record::recorder::{Fate, Recorder};
use crate::record::syscall::{Call, writable_start};
use crate::sys;
use crate::tracee::Task;

impl Recorder {
    pub fn on_exiting(&mut self, thread: &mut Thread) -> Result<Fate> {
        self.stats.count_stop("exit");
        thread.exiting = true;
        let status = thread.task.exit_status()?;
        let state = thread.take_state();
        if let State::InCall(call) = &state {
            self.adopt_unreported_child(thread, call)?;
        }
        let last_call =
            if let State::InCall(call) = &state { Some(call.row.handler()) } else { None };
        let alone = last_call == Some(Handler::Exit);
        // A call that keeps the baton writes straight to the program's memory.
        let was_running = matches!(state, State::Running | State::InCall(_))
            && !matches!(last_call, Some(Handler::Exit | Handler::ExitGroup | Handler::Exec))
            && !thread.doomed
            && thread.group.baton.holder() == Holder::Firm(thread.slot.index);
        let logged = self.log_last_call(thread, state);
        self.for_the_trace(thread, logged)?;
        self.unlock_output(thread);

        // Does anyone who shares memory with it run on?
        let survives = |other: &Thread| alone || !Rc::ptr_eq(&other.process, &thread.process);
        let mut members =
            self.threads.values().filter(|other| Rc::ptr_eq(&other.group, &thread.group));
        let is_watched = members.any(|other| survives(other));
        let leaves_traces = || {
            was_running || self.clears_tid(thread, alone) || !robust_futexes(thread.task).is_empty()
        };
        if is_watched && leaves_traces() {
            if !self.clears_tid(thread, alone) {
                thread.clear_child_tid = Addr::NULL;
            }
            self.wake_holder(&thread.group);
            self.with_baton(thread, Next::Die { status, was_running })?;
            return Ok(Fate::Lives);
        }
        thread.task.let_die()?;
        Ok(Fate::Gone { status })
    }

    /// The kernel clears the word only if the address space lives on.
    fn clears_tid(&self, thread: &Thread, alone: bool) -> bool {
        let shares = |other: &Thread| {
            Rc::ptr_eq(&other.space, &thread.space)
                && (alone || !Rc::ptr_eq(&other.process, &thread.process))
        };
        !thread.clear_child_tid.is_null() && self.threads.values().any(|other| shares(other))
    }

    /// Logs what the kernel is about to write. The thread keeps the baton until it has.
    pub fn die(&mut self, thread: &mut Thread, status: i32, was_running: bool) -> Result<()> {
        if was_running {
            let logged = self.log_shared_memory(thread);
            self.for_the_trace(thread, logged)?;
        }
        self.log_parting_writes(thread, &parting_writes(thread.task, thread.clear_child_tid)?);
        thread.state = State::Dying { status };
        self.clock.hurry();
        Ok(thread.task.let_die()?)
    }

    /// `exec` makes the same writes as an exit does, which other processes may see.
    pub fn foresee_exec(&self, thread: &mut Thread, call: &mut Call) -> Result<()> {
        // The threads that it kills may need the baton to die.
        call.wait = Wait::Rarely;
        let members = self.threads.values().filter(|other| Rc::ptr_eq(&other.group, &thread.group));
        let (siblings, others): (Vec<_>, Vec<_>) =
            members.partition(|other| Rc::ptr_eq(&other.process, &thread.process));
        if others.is_empty() {
            return Ok(());
        }
        let cleared =
            if self.clears_tid(thread, false) { thread.clear_child_tid } else { Addr::NULL };
        thread.parting_writes = parting_writes(thread.task, cleared)?;
        let needs_baton =
            |it: &Thread| self.clears_tid(it, false) || !robust_futexes(it.task).is_empty();
        if !thread.parting_writes.is_empty() && !siblings.iter().any(|it| needs_baton(it)) {
            call.wait = Wait::Never;
        }
        Ok(())
    }

    pub fn log_parting_writes(&mut self, thread: &Thread, writes: &[(Addr, u32)]) {
        for (address, value) in writes {
            self.journal
                .log(thread, &Event::Write { address: *address, bytes: Bytes(value.as_bytes()) });
        }
    }

    /// Replay cannot run a thread up to where it was killed, so what it stored meanwhile is logged:
    /// every page that its process has touched and shares with another.
    fn log_shared_memory(&mut self, thread: &Thread) -> Result<()> {
        let (pagemap, mut touched) = (Pagemap::open(thread.task)?, Vec::new());
        let shares_all = self.threads.values().any(|other| {
            Rc::ptr_eq(&other.space, &thread.space) && !Rc::ptr_eq(&other.process, &thread.process)
        });
        for mapping in writable_mappings(thread.task)?.iter().filter(|it| it.shared || shares_all) {
            pagemap.resident(mapping, &mut touched)?;
        }
        Ok(touched.into_iter().try_for_each(|span| self.journal.log_memory(thread, span))?)
    }

    pub fn bury(&mut self, thread: Box<Thread>, status: i32) {
        self.journal.log(&thread, &Event::Exit { status });
        self.detach_all(&thread);
        if Rc::strong_count(&thread.space) == 1 {
            self.warn_of_changed_files(&thread);
        }
        self.stats.fast_calls += thread.slot.fast_calls.load(Relaxed);
        thread.slot.progress(&thread.group.log);
        self.unlock_output(&thread);
        self.leave_baton(&thread, &thread.group);
        thread.group.members.fetch_sub(1, SeqCst);
        self.retire_if_empty(&thread.group);
    }
}

impl Thread {
    /// A thread that is killed in the instant of being resumed passes its exit stop unseen.
    pub fn foresee_sudden_death(&mut self) -> io::Result<()> {
        if self.group.size() > 1 && self.space.may_share_memory() {
            self.parting_writes = parting_writes(self.task, Addr::NULL)?;
        }
        Ok(())
    }

    /// Whether it waits in an exit stop that will not be reported again.
    pub fn is_held_at_exit(&self) -> bool {
        self.exiting && self.task.exit_status().is_ok()
    }

    pub fn fate_on_death(&self, reported: i32) -> Fate {
        match self.state {
            State::Dying { status } => Fate::Gone { status },
            _ => Fate::Gone { status: reported },
        }
    }
}

/// The words that the kernel will write as a task leaves its address space.
fn parting_writes(task: Task, clear_child_tid: Addr) -> io::Result<Vec<(Addr, u32)>> {
    let released = robust_futexes(task)
        .into_iter()
        .map(|(address, value)| (address, value & FUTEX_WAITERS | FUTEX_OWNER_DIED));
    let cleared = Some((clear_child_tid, 0)).filter(|(address, _)| !address.is_null());
    let mut writes = Vec::new();
    for (start, value) in released.chain(cleared) {
        if writable_start(task, Span { start, length: 4 })?.length == 4 {
            writes.push((start, value));
        }
    }
    Ok(writes)
}

/// The robust futexes that a task holds, with their values.
fn robust_futexes(task: Task) -> Vec<(Addr, u32)> {
    let Ok(head) = sys::query::robust_list(task.0) else { return Vec::new() };
    let Ok([first, offset, pending]) = task.read_value::<[u64; 3]>(head) else { return Vec::new() };
    // The low bit of a link marks a priority-inheriting futex.
    let entry =
        |link: u64| Some(Addr(link & !1)).filter(|entry| *entry != head && !entry.is_null());
    let listed =
        std::iter::successors(entry(first), |current| entry(task.read_value(*current).ok()?));
    let words =
        listed.take(ROBUST_LIST_LIMIT as usize).chain(entry(pending)).map(|entry| entry + offset);
    let words: Vec<_> = words
        .filter_map(|address| Some((address, task.read_value::<u32>(address).ok()?)))
        .collect();
    let own_tid = words.first().and_then(|_| task.tid_in_own_namespace().ok());
    words.into_iter().filter(|(_, value)| Some(value & FUTEX_TID_MASK) == own_tid).collect()
}
