//! Shows where `SIGKILL` found a thread that had long made no syscall.
//!
//! Replay runs a thread only as far as its last event, which for a livelock is where the loop began.
//! A killed thread still has its registers and its memory in its exit stop, so a point is named
//! there. The kernel writes to that memory as each of its siblings dies, so they wait for the point.
//!
//! What the thread has stored to shared memory must reach the other processes of a replay too. With a
//! point, the replayed thread stores it again. Without one, all that it may have changed is logged. So
//! a thread that shares much gets a point as well.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use trace_format::ProcessId;

use super::parting::shared_pages;
use crate::points::repeated_at;
use crate::record::call::is_in_rrpage;
use crate::record::memory::AddressSpaces;
use crate::record::model::{Halted, Owner, Process, State, Thread, Threads};
use crate::record::pending::Pending;
use crate::record::points::Points;
use crate::record::table::Table;
use crate::tracee::Signal;

/// A thread that has logged an event more lately than this replays to about where it was anyway.
const LEAST_QUIET: Duration = Duration::from_millis(50);
/// More shared memory than this is not worth logging for want of a point.
const MOST_LOGGED: u64 = 1 << 20;
/// How long a thread's death waits for its running sibling to reach its exit stop.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub struct Kills {
    threads: Rc<Threads>,
    points: Rc<Points>,
    spaces: Rc<AddressSpaces>,
    /// When it is too late for the point of each killed process, as one of its threads may be gone.
    deadlines: Table<ProcessId, Instant>,
}

impl Kills {
    pub fn new(threads: Rc<Threads>, points: Rc<Points>, spaces: Rc<AddressSpaces>) -> Self {
        Self { threads, points, spaces, deadlines: Table::default() }
    }

    /// For a thread in its exit stop, which was running until then. Returns whether replay will take it
    /// to where it is.
    pub fn name_point(&self, halted: &Halted, status: i32) -> io::Result<bool> {
        let thread = &halted.thread();
        let is_too_late =
            self.deadlines.get(thread.process.id).is_some_and(|it| *it <= Instant::now());
        if status != i32::from(Signal::SIGKILL.0) || is_too_late {
            return Ok(false);
        }
        let shared_bytes = || {
            shared_pages(thread, &self.threads)
                .map(|all| all.iter().map(|it| it.length).sum::<u64>())
        };
        if !(is_spinning(thread) || self.is_watched(thread) && shared_bytes()? > MOST_LOGGED) {
            return Ok(false);
        }
        let (registers, space) = (halted.registers()?, thread.space());
        let (ip, mut code) = (registers.ip(), [0; 16]);
        let length = space.memory.peek(ip, &mut code);
        let instruction = Decoder::new(64, &code[..length], DecoderOptions::NONE).decode();
        // A living thread would run on from these places to one that replay can find.
        let is_unnameable = is_in_rrpage(&registers)
            || self.spaces.sites().is_stub(&space, ip)
            || matches!(instruction.mnemonic(), Mnemonic::Syscall | Mnemonic::Hlt)
            || repeated_at(&space.memory, ip).is_some();
        if is_unnameable || thread.undo.has_not_run(&registers) {
            return Ok(!is_unnameable);
        }
        self.points.name_last(halted).map(|()| true)
    }

    /// Whether it has the baton, and another process can see what it stores.
    pub fn is_watched(&self, thread: &Thread) -> bool {
        thread.holds_baton() && self.threads.has_foreign_member(thread)
    }

    /// The point that a thread in its exit stop has to wait for, if there may be one.
    pub fn pending_point(&self, thread: &Thread, status: i32) -> Option<Pending> {
        if status != i32::from(Signal::SIGKILL.0) {
            return None;
        }
        let (now, process) = (Instant::now(), thread.process.id);
        let holder = self.threads.holder_in(&thread.group());
        let sibling = holder.filter(|it| it.process == thread.process && it.id != thread.id);
        let may_get_point = |it: &Rc<Thread>| is_spinning(it) || self.is_watched(it);
        let Some(runner) = sibling.filter(|it| it.state() == State::Running && may_get_point(it))
        else {
            self.deadlines.set(process, now);
            return None;
        };
        let deadline = self.deadlines.get(process).map_or(now + LONGEST_WAIT, |it| *it);
        self.deadlines.set(process, deadline);
        let runner = Rc::downgrade(&runner);
        Some(Pending::until(move || {
            runner.upgrade().is_none_or(|it| it.state() != State::Running)
                || Instant::now() >= deadline
        }))
    }
}

impl Owner for Kills {
    /// A thread that is killed in the instant of being resumed passes its exit stop unseen.
    fn forget(&self, thread: &Thread) {
        if thread.state() != State::Dying {
            self.deadlines.set(thread.process.id, Instant::now());
        }
    }

    fn forget_process(&self, process: Process) {
        self.deadlines.remove(process.id);
    }
}

fn is_spinning(thread: &Thread) -> bool {
    let group = thread.group();
    thread.holds_baton() && group.quiet_for() >= LEAST_QUIET
}
