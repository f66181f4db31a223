//! A thread's end.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use trace_format::syscalls::Wait;
use trace_format::{Addr, Bytes, Event, ThreadId};
use zerocopy::IntoBytes;

use super::parting::{parting_writes, robust_futexes, shared_pages};
use crate::record::journal::Journal;
use crate::record::memory::AddressSpaces;
use crate::record::model::{
    AtRest, Continuation, Halted, Next, Owner, Space, State, Thread, Threads, Turn,
};
use crate::record::pending::Pending;
use crate::record::stats::Counters;
use crate::record::table::Table;

pub struct Exits {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    counters: Rc<Counters>,
    owners: Vec<Rc<dyn Owner>>,
    leaving: Table<ThreadId, Leaving>,
    /// The threads in or past their exit stops.
    deaths: Table<ThreadId, Death>,
    /// Those of them that have left their exit stops.
    dying: Table<ThreadId, Rc<Thread>>,
}

/// A call by which a thread leaves its address space.
#[derive(Clone, Copy, PartialEq)]
pub enum LastCall {
    Exit,
    ExitGroup,
    Exec,
}

#[derive(Default)]
struct Leaving {
    clear_child_tid: Addr,
    last_call: Option<LastCall>,
    /// What the kernel will have written if its next stop is an `exec`, or if it dies with none.
    foreseen: Vec<(Addr, u32)>,
}

#[derive(Clone, Copy)]
struct Death {
    status: i32,
    /// It may have stored things that replay never will.
    was_running: bool,
    /// Survivors can see what the kernel writes for it, so it dies with the baton.
    is_seen: bool,
}

impl Exits {
    pub fn new(
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        spaces: Rc<AddressSpaces>,
        counters: Rc<Counters>,
        owners: Vec<Rc<dyn Owner>>,
    ) -> Self {
        let (leaving, deaths, dying) = Default::default();
        Self { threads, journal, spaces, counters, owners, leaving, deaths, dying }
    }

    pub fn set_clear_child_tid(&self, thread: &Thread, address: Addr) {
        self.leaving.row(thread.id).clear_child_tid = address;
    }

    pub fn note_last_call(&self, thread: &Thread, call: Option<LastCall>) {
        self.leaving.row(thread.id).last_call = call;
    }

    pub fn is_in_exec(&self, thread: &Thread) -> bool {
        self.leaving.row(thread.id).last_call == Some(LastCall::Exec)
    }

    /// `exec` makes the same writes as an exit does, which other processes may see. Returns what is
    /// to become of the baton meanwhile.
    pub fn foresee_exec(&self, thread: &Thread) -> io::Result<Wait> {
        self.release_space(thread, true)?;
        if !self.threads.has_foreign_member(thread) {
            return Ok(Wait::Rarely);
        }
        let writes = parting_writes(thread.task(), self.cleared_word(thread, false))?;
        // The threads that it kills may need the baton to die.
        let mut keeps_baton = !writes.is_empty();
        for sibling in self.threads.siblings(thread) {
            keeps_baton &= self.cleared_word(&sibling, false).is_null()
                && robust_futexes(sibling.task())?.is_empty();
        }
        self.leaving.row(thread.id).foreseen = writes;
        Ok(if keeps_baton { Wait::Never } else { Wait::Rarely })
    }

    /// A thread that is killed in the instant of being resumed passes its exit stop unseen.
    pub fn prepare_to_run(&self, at_rest: &AtRest) -> io::Result<()> {
        let thread = at_rest.thread();
        if thread.group().size() > 1 && self.spaces.views().shares_memory(&thread.space()) {
            let writes = parting_writes(thread.task(), Addr::NULL)?;
            self.leaving.row(thread.id).foreseen = writes;
        }
        Ok(())
    }

    /// For whatever is heard of a thread next. If it `has_left` its address space, the foreseen writes
    /// have happened.
    pub fn settle_foreseen(&self, thread: &Thread, has_left: bool) {
        let writes = std::mem::take(&mut self.leaving.row(thread.id).foreseen);
        if has_left {
            self.log_writes(thread, &writes);
        }
    }

    /// `may_have_run` says that the thread may have got further than replay will take it.
    /// The kernel must write nothing for it before `last_point` is done.
    pub fn on_exit_stop(
        &self,
        halted: Halted,
        status: i32,
        may_have_run: bool,
        last_point: Option<Pending>,
    ) -> io::Result<Next> {
        let thread = &halted.thread();
        let last_call = self.leaving.row(thread.id).last_call;
        let is_alone = last_call == Some(LastCall::Exit);
        // A call that keeps the baton writes straight to the program's memory.
        let was_running = may_have_run && last_call.is_none() && thread.holds_baton();
        let (group, cleared) = (thread.group(), self.cleared_word(thread, is_alone));
        self.set_clear_child_tid(thread, cleared);
        let has_survivor =
            if is_alone { group.size() > 1 } else { self.threads.has_foreign_member(thread) };
        let is_seen = has_survivor
            && (was_running || !cleared.is_null() || !robust_futexes(thread.task())?.is_empty());
        let is_last =
            last_call == Some(LastCall::ExitGroup) || self.threads.count_in(thread.process) == 1;
        if is_last || (!is_alone && thread.task().0 == thread.process.pid) {
            self.release_space(thread, is_last && !was_running && thread.holds_baton())?;
        }
        self.deaths.set(thread.id, Death { status, was_running, is_seen });
        if is_seen {
            group.wake_holder();
            return Ok(Next::WithBaton(Continuation::Exit(halted)));
        }
        match last_point {
            Some(pending) => Ok(Next::After(pending, Continuation::Death(halted))),
            None => self.let_die(halted),
        }
    }

    /// Logs what the kernel is about to write.
    pub fn log_exit(&self, turn: Turn) -> io::Result<Next> {
        let thread = &turn.thread();
        if self.death(thread).is_some_and(|death| death.was_running) {
            self.log_shared_memory(thread)?;
        }
        let cleared = self.leaving.row(thread.id).clear_child_tid;
        self.log_writes(thread, &parting_writes(thread.task(), cleared)?);
        self.let_die(turn.keep())
    }

    pub fn let_die(&self, halted: Halted) -> io::Result<Next> {
        let thread = halted.thread();
        if let Some(reading) =
            self.journal.take_pending(&thread).or_else(|| self.spaces.take_pending(&thread))
        {
            return Ok(Next::After(reading, Continuation::Death(halted)));
        }
        self.dying.set(thread.id, thread.clone());
        halted.let_die()?;
        let unseen = self.death(&thread).filter(|death| !death.is_seen);
        Ok(unseen.map_or(Next::Resumed, |death| Next::Gone(thread, death.status)))
    }

    /// Whether any thread has yet to finish dying, and the ones that have. A leader's death is not
    /// reported while its process has other threads.
    pub fn dying(&self) -> (bool, Vec<(Rc<Thread>, i32)>) {
        let dying = self.dying.select(|_, thread| Some(thread.clone()));
        let is_dead = |it: &&Rc<Thread>| it.state() == State::Dying && it.task().is_zombie();
        let dead = dying.iter().filter(is_dead);
        (
            !dying.is_empty(),
            dead.filter_map(|it| Some((it.clone(), self.death(it)?.status))).collect(),
        )
    }

    /// The status that the thread's exit stop gave, if it made one, goes before `reported`.
    pub fn bury(&self, thread: &Thread, reported: i32) {
        let status = self.deaths.remove(thread.id).map_or(reported, |death| death.status);
        self.journal.log(thread, &Event::Exit { status });
        self.journal.take_pending(thread);
        self.counters.count_fast_calls(thread.slot.fast_calls.load(Relaxed));
        // The next thread in this slot must not find a transaction in it.
        thread.slot.progress(&thread.space().slot.log);
        self.threads.remove(thread);
        self.leaving.remove(thread.id);
        self.dying.remove(thread.id);
        self.owners.iter().for_each(|owner| owner.forget(thread));
        if self.threads.count_in(thread.process) == 0 {
            self.owners.iter().for_each(|owner| owner.forget_process(thread.process));
        }
        self.forget_if_unused(&thread.space());
    }

    /// For a thread that `exec` has moved out of `old`.
    pub(super) fn note_exec(&self, thread: &Thread, old: &Space) {
        self.leaving.remove(thread.id);
        self.forget_if_unused(old);
    }

    /// For a process that is leaving its address space, which another may share.
    fn release_space(&self, thread: &Thread, has_turn: bool) -> io::Result<()> {
        if self.threads.has_foreign_sharer(thread) {
            return Ok(());
        }
        self.spaces.release_all(thread, has_turn)
    }

    fn forget_if_unused(&self, space: &Space) {
        if space.is_unused() {
            self.owners.iter().for_each(|owner| owner.forget_space(space));
        }
    }

    fn death(&self, thread: &Thread) -> Option<Death> {
        self.deaths.get(thread.id).map(|death| *death)
    }

    /// Its `clear_child_tid`, or null: the kernel clears the word only if the address space lives on.
    fn cleared_word(&self, thread: &Thread, is_alone: bool) -> Addr {
        let word = self.leaving.row(thread.id).clear_child_tid;
        let lives_on = if is_alone {
            !thread.space().has_one_user()
        } else {
            self.threads.has_foreign_sharer(thread)
        };
        if lives_on { word } else { Addr::NULL }
    }

    fn log_writes(&self, thread: &Thread, writes: &[(Addr, u32)]) {
        for (address, value) in writes {
            self.journal
                .log(thread, &Event::Write { address: *address, bytes: Bytes(value.as_bytes()) });
        }
    }

    /// Logs every page that the thread's process has touched and shares with another.
    fn log_shared_memory(&self, thread: &Thread) -> io::Result<()> {
        let touched = shared_pages(thread, &self.threads)?;
        touched.into_iter().try_for_each(|span| self.journal.log_memory(thread, span))
    }
}
