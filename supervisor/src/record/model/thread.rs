//! A recorded thread: who it is, what it shares, and whether it moves.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rrpage::record::{Holder, Phase};
use trace_format::{ProcessId, ThreadId};

use super::group::Group;
use super::space::Space;
use crate::faults;
use crate::record::arena::{DescriptorTable, OwnSlot};
use crate::record::call::{Call, last_fast_call};
use crate::record::undo;
use crate::tracee::{Signal, Task};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pub id: ProcessId,
    pub pid: i32,
}

/// What the recorder last did with a thread. Only [`super::Halted`] changes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It is in a stop that the recorder has yet to end.
    Halted,
    /// It runs the program's code, or `rrpage`.
    Running,
    /// It is in the kernel for a slow call, and will stop at its end.
    InCall,
    /// The kernel is setting up the frame for this signal's handler.
    EnteringHandler(Signal),
    /// Job control has stopped it, at rest and without the baton.
    JobStopped,
    /// It is in its exit stop, which will not be reported again.
    AtExit,
    /// It has left its exit stop.
    Dying,
}

/// A reason to keep a thread's calls off the fast path. Each has one owner.
#[derive(Clone, Copy)]
pub enum SlowPath {
    /// The user has asked for that, or the way of trapping needs it.
    Always,
    /// Its process has attached to other threads, so the recorder answers its waits.
    Tracing,
    /// Another thread has attached to it.
    Traced,
    /// It has to come to rest, for its `cpuid` or its `rdtsc` to be made to fault.
    LacksFaulting,
    /// Its signal mask is the recorder's, which the program must not see.
    HoldsSignals,
    /// Its descriptor table is not in its own arena.
    ForeignDescriptors,
    /// Its personality may add to the protections that it asks for.
    ReadImpliesExec,
    /// It has switched Syscall User Dispatch on, which the recorder emulates.
    UserDispatch,
    /// A sample of its memory may be due, and is taken only in a slow call.
    Sampled,
    /// Chaos may hold it up after its next call.
    Chaotic,
    /// It is to stop at a counted site, where it has a trap that no other thread must meet.
    AwaitedAtSite,
}

/// What a thread may share with others.
#[derive(Clone)]
pub struct Links {
    pub space: Rc<Space>,
    pub descriptors: Rc<DescriptorTable>,
    pub group: Rc<Group>,
}

pub struct Thread {
    pub id: ThreadId,
    pub process: Process,
    pub slot: OwnSlot,
    pub undo: Rc<undo::Entry>,
    pub(super) task: Cell<Task>,
    pub(super) state: Cell<State>,
    links: RefCell<Links>,
    /// A bit for each [`SlowPath`] that holds.
    slow_paths: Cell<u16>,
}

impl Thread {
    pub(super) fn new(
        (id, process, task): (ThreadId, Process, Task),
        slot: OwnSlot,
        undo: Rc<undo::Entry>,
        links: Links,
    ) -> Self {
        slot.fast_calls.store(0, Relaxed);
        let (task, state) = (Cell::new(task), Cell::new(State::Halted));
        let thread = Self {
            id,
            process,
            slot,
            undo,
            task,
            state,
            links: links.into(),
            slow_paths: 0.into(),
        };
        thread.fill_slot();
        thread.join();
        thread
    }

    pub fn task(&self) -> Task {
        self.task.get()
    }

    pub fn state(&self) -> State {
        self.state.get()
    }

    pub fn space(&self) -> Rc<Space> {
        self.links.borrow().space.clone()
    }

    pub fn descriptors(&self) -> Rc<DescriptorTable> {
        self.links.borrow().descriptors.clone()
    }

    pub fn group(&self) -> Rc<Group> {
        self.links.borrow().group.clone()
    }

    pub fn shares_space_with(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.links.borrow().space, &other.links.borrow().space)
    }

    pub fn is_in(&self, group: &Rc<Group>) -> bool {
        Rc::ptr_eq(&self.links.borrow().group, group)
    }

    /// Changes what it shares, and tells `rrpage`. Returns what it shared before.
    pub fn relink(&self, change: impl FnOnce(&mut Links)) -> Links {
        let old = self.links.borrow().clone();
        change(&mut self.links.borrow_mut());
        self.join();
        leave(&old);
        old
    }

    /// Gives it the address space and the descriptor table that `exec` has made. Returns the old space.
    pub fn enter_space(
        &self,
        space: Rc<Space>,
        descriptors: Rc<DescriptorTable>,
    ) -> io::Result<Rc<Space>> {
        self.slot.move_to(&space.slot)?;
        self.fill_slot();
        Ok(self.relink(|links| (links.space, links.descriptors) = (space, descriptors)).space)
    }

    fn fill_slot(&self) {
        let slot = &self.slot;
        slot.id.store(self.id.0, Relaxed);
        slot.own_index.store(slot.index, Relaxed);
        slot.logged_time.store(0, Relaxed);
        [
            &slot.needs_help,
            &slot.is_recalled,
            &slot.awaits_baton,
            &slot.was_preempted,
            &slot.holds_tick,
            &slot.runs_instruction,
            &slot.is_yielding,
            &slot.may_read_time_stamp,
        ]
        .iter()
        .for_each(|it| it.store(false, Relaxed));
        self.group().sleeper(slot.index).waits_stopped.store(false, Relaxed);
    }

    fn join(&self) {
        let Links { space, descriptors, group } = &*self.links.borrow();
        group.add_member();
        space.users.update(|users| users + 1);
        space.group.replace(Rc::downgrade(group));
        let table = descriptors.index_in(&space.slot);
        self.set_slow_path(SlowPath::ForeignDescriptors, table.is_none());
        self.slot.descriptors.store(table.unwrap_or(0), SeqCst);
        self.slot.group.store(group.index(), SeqCst);
    }

    /// Makes it a waiter for the baton that is in a ptrace stop.
    pub fn queue_stopped(&self) {
        self.group().queue_stopped(self.slot.index);
    }

    pub(super) fn unlink(&self) {
        leave(&self.links.borrow());
    }

    pub fn set_slow_path(&self, reason: SlowPath, holds: bool) {
        self.slow_paths.update(|all| all & !(1 << reason as u8) | u16::from(holds) << reason as u8);
        self.slot.declines.store(self.slow_paths.get() != 0, SeqCst);
    }

    pub fn may_use_fast_path(&self) -> bool {
        self.slow_paths.get() == 0
    }

    pub fn is_traced(&self) -> bool {
        self.slow_paths.get() & 1 << SlowPath::Traced as u8 != 0
    }

    pub fn holds_baton(&self) -> bool {
        self.links.borrow().group.baton.holder() == Holder::Firm(self.slot.index)
    }

    /// The call that it was in the kernel for a moment ago, by either path.
    pub fn call_in_kernel(&self) -> Option<Call> {
        let is_fast = self.state() == State::Running && self.slot.phase() == Phase::Entered;
        if is_fast {
            Some(last_fast_call(&self.slot))
        } else {
            self.undo.call_in_kernel().map(|it| it.clone())
        }
    }

    /// Whether it was killed in a stop that has since been dropped, so that more will be heard of it.
    /// `None` if there is no such stop.
    pub fn was_killed_in_stop(&self) -> Option<bool> {
        let stopped = self.undo.take_stranded()?;
        let is_held_at_exit =
            self.state() == State::AtExit && faults::uncounted(|| stopped.exit_status()).is_ok();
        let was_killed = stopped.is_exiting() && !is_held_at_exit;
        self.undo.strand(stopped);
        Some(was_killed)
    }

    /// Makes it stop at the doorbell as soon as any call that it is making in `rrpage` has ended.
    pub fn recall(&self) {
        self.slot.needs_help.store(true, SeqCst);
        self.slot.is_recalled.store(true, SeqCst);
        self.group().rouse(self.slot.index);
    }

    /// Asks for a stop, unless it is in one or cannot run the program's code before its next.
    pub fn interrupt(&self) {
        if matches!(self.state(), State::Running | State::InCall) {
            self.undo.interrupt(self.task());
        }
    }
}

fn leave(links: &Links) {
    links.group.remove_member();
    links.space.users.update(|users| users - 1);
    if links.space.is_unused() {
        links.group.remove_log(&links.space.slot);
    }
}
