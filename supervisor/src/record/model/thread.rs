//! A recorded thread, and its process.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rrpage::layout::IMAGE;
use rrpage::record::{self as shared, Descriptors};
use rustix::thread::CpuSet;
use trace_format::{Addr, ProcessId, Registers, ThreadId};

use super::{Group, Slot, Space};
use crate::record::mapping::objects::Object;
use crate::record::schedule::Branches;
use crate::record::seccomp::Policy;
use crate::record::signal::{Deferred, TrapActions};
use crate::record::syscall::{Attached, Call, Remainder};
use crate::tracee::{Resume, Signal, SignalInfo, Task};

/// An `orig_rax` that means "in no syscall", as the kernel reads only its low half. Every entry to
/// the kernel overwrites it, so a thread that still has it has run no instruction since.
pub const UNMOVED: u64 = 0x5a5a_5a5a_ffff_ffff;

pub struct Process {
    pub id: ProcessId,
    pub pid: i32,
    pub trap_actions: Cell<TrapActions>,
    /// What the program believes. The supervisor could not read a process that really was not.
    pub dumpable: Cell<bool>,
    /// How many signals its threads have stopped for, faults aside.
    pub signals_taken: Cell<u64>,
}

pub enum State {
    /// In the program's code or in `rrpage`, or in the hands of the supervisor.
    Running,
    /// In the kernel, for a slow call.
    InCall(Box<Call>),
    /// On its way into the kernel, or in it, for the rest of a write.
    Remainder(Box<Remainder>),
    /// Stopped until it gets the baton.
    WantsBaton(Next),
    /// Stopped until it gets the lock on the output stream that it writes to.
    WantsOutput(Box<Call>),
    /// Stopped until this other thread, which it has attached to, is suspended.
    WantsStop(Box<Call>, Task),
    /// At rest and without the baton, for the sake of chaos or of a call that is to be made later.
    Delayed { until: Instant },
    /// The kernel is setting up a signal handler's frame.
    EnteringHandler(Signal),
    /// Stopped by job control, at rest and without the baton.
    JobStopped,
    /// Likewise, by a thread that has attached to it.
    Suspended,
    /// Keeps the baton until the kernel has made its last writes for it.
    Dying { status: i32 },
}

/// What to do with a stopped thread once it has the baton.
pub enum Next {
    /// It is at rest: let it go on.
    Proceed,
    Begin(Box<Call>),
    /// The kernel has finished the call, leaving these registers.
    Complete(Box<Call>, Box<Registers>),
    /// Put it back before the syscall that it has entered, with these registers.
    Rewind(Box<Registers>),
    Die {
        status: i32,
        was_running: bool,
    },
}

pub struct Thread {
    pub id: ThreadId,
    pub task: Task,
    pub slot: Slot<shared::Thread>,
    pub process: Rc<Process>,
    pub space: Rc<Space>,
    pub descriptors: Rc<Slot<Descriptors>>,
    pub group: Rc<Group>,
    /// Groups that it was merged out of while it may have been looking at their batons.
    pub former_groups: Vec<Rc<Group>>,
    pub state: State,

    /// The signal of the delivery stop that it is held in.
    pub arrived: Option<SignalInfo>,
    pub deferred: Deferred,
    pub branches: Branches,
    /// The kernel will restart its last call unless a handler runs first.
    pub restarting: bool,
    /// That call, for `restart_syscall`.
    pub interrupted_call: Option<Box<Call>>,
    /// The last thing that it did was to return from a signal handler.
    pub left_handler: bool,
    /// It was given a fatal signal, and runs no further.
    pub doomed: bool,
    /// Its exit stop has been reported.
    pub exiting: bool,
    pub job_stopped: bool,
    /// How long it is to be held up when it is next at rest.
    pub delay: Option<Duration>,
    /// The supervisor has interrupted it, which may yet disturb a syscall.
    pub interrupt_sent: bool,
    /// Its process's `signals_taken` as its last slow call began.
    pub signals_before_call: u64,
    /// A trap after the string instruction that it is finishing, and the byte that this replaced.
    pub string_trap: Option<(Addr, u8)>,
    /// It has mapped this, and may not run until all who map it are in its group.
    pub must_join: Option<Rc<Object>>,
    pub policy: Policy,
    /// Another of the program's threads has attached to it, so it is to come to rest and stay so.
    pub suspended: bool,
    /// The threads that it has attached to.
    pub attached: Vec<Attached>,
    pub clear_child_tid: Addr,
    /// What the kernel will have written if its next stop is an `exec`, or its death.
    pub parting_writes: Vec<(Addr, u32)>,
    /// The affinity that the program sees, while the real one is its group's core.
    pub affinity: Option<CpuSet>,
    /// The CPU traps its every `cpuid`.
    pub cpuid_faults: bool,
}

impl Thread {
    pub fn new(
        id: ThreadId,
        task: Task,
        slot: Slot<shared::Thread>,
        process: Rc<Process>,
        space: Rc<Space>,
        descriptors: Rc<Slot<Descriptors>>,
        group: Rc<Group>,
    ) -> Box<Self> {
        slot.id.store(id.0, Relaxed);
        slot.own_index.store(slot.index, Relaxed);
        slot.fast_calls.store(0, Relaxed);
        slot.logged_time.store(0, Relaxed);
        slot.needs_help.store(false, Relaxed);
        slot.waits_stopped.store(false, Relaxed);
        group.members.fetch_add(1, SeqCst);
        let thread = Box::new(Self {
            id,
            task,
            slot,
            process,
            space,
            descriptors,
            group,
            former_groups: Vec::new(),
            state: State::Running,
            arrived: None,
            deferred: Deferred::default(),
            branches: Branches::default(),
            restarting: false,
            interrupted_call: None,
            left_handler: false,
            doomed: false,
            exiting: false,
            job_stopped: false,
            delay: None,
            interrupt_sent: false,
            signals_before_call: 0,
            string_trap: None,
            must_join: None,
            policy: Policy::default(),
            suspended: false,
            attached: Vec::new(),
            clear_child_tid: Addr::NULL,
            parting_writes: Vec::new(),
            affinity: None,
            cpuid_faults: false,
        });
        thread.publish_links();
        thread
    }

    /// Tells `rrpage` its group, address space and descriptor table.
    pub fn publish_links(&self) {
        self.slot.space.store(self.space.slot.index, SeqCst);
        self.slot.descriptors.store(self.descriptors.index, SeqCst);
        self.slot.group.store(self.group.index(), SeqCst);
    }

    /// Returns the group that it leaves.
    pub fn move_to(&mut self, group: &Rc<Group>) -> Rc<Group> {
        group.members.fetch_add(1, SeqCst);
        let old = std::mem::replace(&mut self.group, group.clone());
        old.members.fetch_sub(1, SeqCst);
        self.publish_links();
        old
    }

    pub fn take_state(&mut self) -> State {
        std::mem::replace(&mut self.state, State::Running)
    }

    /// Whether a thread that has stopped with these registers is at rest, having been so before.
    pub fn has_not_run(&self, registers: &Registers) -> bool {
        let leaving_syscall = registers.orig_rax as i32 >= 0;
        !IMAGE.contains(registers.ip())
            && (self.restarting || leaving_syscall || registers.orig_rax == UNMOVED)
    }

    /// Gives the registers to a thread that is at rest with them.
    pub fn rest_with(&self, registers: &Registers) -> io::Result<()> {
        self.space.layout.borrow_mut().sites.note_resting_place(registers.ip());
        self.task.set_registers(&Registers { orig_rax: UNMOVED, ..*registers })
    }

    /// Lets it go on from a stop that changed nothing, unless job control has stopped it.
    pub fn carry_on(&self) -> io::Result<()> {
        if !self.job_stopped {
            return self.task.resume(Resume::Continue);
        }
        self.task.resume(Resume::Listen).or_else(|_| {
            // Injected code has moved it to another kind of stop. This brings the right one back.
            self.task.interrupt()?;
            self.task.resume(Resume::Continue)
        })
    }

    /// Whether only an interrupt would stop it.
    pub fn is_on_the_move(&self) -> bool {
        matches!(self.state, State::Running | State::InCall(_) | State::Remainder(_))
            && !self.job_stopped
    }

    pub fn interrupt(&mut self) {
        self.interrupt_sent = true;
        // If it has been killed, a stop is on its way just the same.
        let _ = self.task.interrupt();
    }
}
