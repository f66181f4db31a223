//! The threads and address spaces of a replay, and which thread the next event belongs to.
//!
//! Only events make and end them: `Spawn`, `Exec` and `Exit`. An address space lives as long as a
//! thread uses it. One that a `fork` made is a clone of its parent's, and one that an `exec` made is
//! a clone of a blank one. Clones share a kernel task until one of them changes, so cloning all of
//! this for a checkpoint makes no syscall.
//!
//! The trace is not trusted. An event for a thread that does not exist is damage, and registers
//! from the trace are shown to the kernel before a thread gets them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Result, ensure};
use rustix::process::Pid;
use trace_format::{Addr, Exec, ProcessId, Registers, Span, Spawn, ThreadId};

use super::address_space::AddressSpace;
use super::error::damaged;
use super::host::KERNEL_SPACE;
use super::thread::{ReplayedProcess, ReplayedThread, SpaceId, ThreadNaming};
use crate::sys::affinity::pin;
use crate::tracee::{ExtendedState, Signal};

/// The kernel keeps no more of a thread's name.
const NAME_LENGTH: usize = 15;

/// This is several times as many threads as the recorder allows at once.
pub const MAX_THREADS: usize = 1 << 16;

/// The segment selectors of 64-bit programs.
const USER_CODE: u64 = 0x33;
const USER_DATA: u64 = 0x2b;

#[derive(Clone)]
pub struct Processes {
    current: ThreadId,
    threads: BTreeMap<ThreadId, ReplayedThread>,
    spaces: BTreeMap<SpaceId, AddressSpace>,
    /// How many threads use each of them.
    users: BTreeMap<SpaceId, u32>,
    spaces_made: u64,
    /// What every `Exec` starts from.
    blank: AddressSpace,
    naming: Option<ThreadNaming>,
}

impl Processes {
    pub fn new(blank: AddressSpace) -> Self {
        let (threads, spaces, users) = Default::default();
        Self { current: ThreadId(1), threads, spaces, users, spaces_made: 0, blank, naming: None }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.blank.clone());
    }

    pub fn threads(&self) -> impl Iterator<Item = (ThreadId, &ReplayedThread)> {
        self.threads.iter().map(|(id, thread)| (*id, thread))
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    /// The thread that the next event belongs to. It need not exist.
    pub fn current_id(&self) -> ThreadId {
        self.current
    }

    pub fn current(&self) -> Result<(&ReplayedThread, &AddressSpace)> {
        let thread = self.thread(self.current).ok_or_else(|| no_thread(self.current))?;
        Ok((thread, self.space_of(thread)))
    }

    pub fn current_mut(&mut self) -> Result<(&mut ReplayedThread, &mut AddressSpace)> {
        self.thread_mut(self.current)
    }

    pub fn thread(&self, id: ThreadId) -> Option<&ReplayedThread> {
        self.threads.get(&id)
    }

    pub fn thread_mut(&mut self, id: ThreadId) -> Result<(&mut ReplayedThread, &mut AddressSpace)> {
        let thread = self.threads.get_mut(&id).ok_or_else(|| no_thread(id))?;
        let space = self.spaces.get_mut(&thread.space).expect("its thread keeps it");
        Ok((thread, space))
    }

    /// The threads of one process, oldest first.
    pub fn threads_of(
        &self,
        process: ProcessId,
    ) -> impl Iterator<Item = (ThreadId, &ReplayedThread)> {
        let threads = self.threads.iter().filter(move |(_, thread)| thread.process.id == process);
        threads.map(|(id, thread)| (*id, thread))
    }

    pub fn space_of(&self, thread: &ReplayedThread) -> &AddressSpace {
        &self.spaces[&thread.space]
    }

    pub fn spaces(&self) -> impl Iterator<Item = &AddressSpace> {
        self.spaces.values()
    }

    pub fn spaces_mut(&mut self) -> impl Iterator<Item = &mut AddressSpace> {
        self.spaces.values_mut()
    }

    /// An object has changed or may change, and any address space may show it anywhere.
    pub(super) fn invalidate_views(&mut self) {
        let everywhere = Span::between(Addr::NULL, KERNEL_SPACE);
        self.spaces_mut().for_each(|space| space.invalidate(everywhere));
    }

    /// A thread's registers as the program knows them, so `rip` is never in a stub.
    pub fn registers(&self, id: ThreadId) -> Option<Registers> {
        let thread = self.thread(id)?;
        let rip = self.space_of(thread).patches().origin(thread.registers.ip()).0;
        Some(Registers { rip, ..thread.registers })
    }

    pub fn switch_to(&mut self, id: ThreadId) {
        self.current = id;
    }

    /// Notes that a thread has reached the stop with this index and this event number.
    pub fn note_stop(&mut self, id: ThreadId, index: u64, event_number: u64) {
        if let Some(thread) = self.threads.get_mut(&id) {
            (thread.last_stop, thread.last_event) = (Some(index), event_number);
        }
    }

    /// With no `xsave` area, the current thread keeps its vector registers.
    pub fn set_registers(&mut self, registers: Registers, area: Option<Vec<u8>>) -> Result<()> {
        let (thread, space) = self.current_mut()?;
        let mut new = ReplayedThread { registers: registers.normalized(), ..thread.clone() };
        if let Some(area) = area {
            new.extended = ExtendedState::from_area(area).into();
        }
        check_state(space, &new)?;
        *thread = new;
        Ok(())
    }

    pub fn rename(&mut self, name: &[u8]) -> Result<()> {
        self.current_mut()?.0.name = short_name(name);
        Ok(())
    }

    pub fn rename_tid(&mut self, tid: i32, name: &[u8]) {
        let named = self.threads.values_mut().filter(|thread| thread.tid == tid);
        named.for_each(|thread| thread.name = short_name(name));
    }

    pub fn naming(&self) -> Option<ThreadNaming> {
        self.naming.filter(|naming| self.threads.contains_key(&naming.writer))
    }

    pub fn set_naming(&mut self, naming: Option<ThreadNaming>) {
        self.naming = naming;
    }

    pub fn set_ignored(&mut self, process: ProcessId, signal: Signal, is_ignored: bool) {
        for thread in self.threads.values_mut().filter(|thread| thread.process.id == process) {
            thread.ignored_signals &= !signal.bit();
            thread.ignored_signals |= if is_ignored { signal.bit() } else { 0 };
        }
    }

    /// The oldest thread of each process.
    pub fn leaders(&self) -> impl Iterator<Item = &ReplayedThread> {
        let mut seen = BTreeSet::new();
        self.threads.values().filter(move |thread| seen.insert(thread.process.id))
    }

    /// Moves the current address space to a core. Its forks and checkpoints inherit that, and the
    /// programs that start later follow it for speed.
    pub fn pin_to(&mut self, core: usize) -> Result<()> {
        pin(Pid::from_raw(self.current_mut()?.1.host_to_change()?.task().0), core);
        pin(Pid::from_raw(self.blank.host_to_read().task().0), core);
        Ok(())
    }

    pub fn spawn(&mut self, spawn: &Spawn) -> Result<()> {
        let exists = self.threads.contains_key(&spawn.thread);
        ensure!(!exists, damaged(format_args!("thread {} starts twice", spawn.thread.0)));
        self.check_room()?;
        let (parent, space) = self.current_mut()?;
        let mut child = ReplayedThread { tid: spawn.tid, last_stop: None, ..parent.clone() };
        child.registers =
            Registers { rax: 0, rsp: spawn.rsp, fs_base: spawn.fs_base, ..parent.registers };
        check_state(space, &child)?;
        if spawn.process != parent.process.id {
            let process =
                ReplayedProcess { id: spawn.process, pid: spawn.pid, ..(*parent.process).clone() };
            child.process = process.into();
        }
        if !spawn.shares_memory {
            let copy = space.clone();
            child.space = self.add_space(copy);
        }
        *self.users.entry(child.space).or_default() += 1;
        self.threads.insert(spawn.thread, child);
        Ok(())
    }

    /// Starts the program at `path` in an empty address space. The first `Exec` also makes the thread.
    pub fn exec(&mut self, exec: &Exec, path: Rc<[u8]>) -> Result<()> {
        let changes_process =
            self.current().is_ok_and(|(thread, _)| thread.process.id != exec.process);
        ensure!(!changes_process, damaged("an exec moves a thread to another process"));
        self.check_room()?;
        let Exec { process: id, pid, executable, auxv, .. } = *exec;
        let process =
            ReplayedProcess { id, pid, executable, path: path.clone(), auxv: auxv.0.into() };
        let thread = ReplayedThread {
            tid: pid,
            name: short_name(path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()),
            process: process.into(),
            space: self.add_space(self.blank.clone()),
            registers: Registers { cs: USER_CODE, ss: USER_DATA, ..Registers::default() },
            extended: ExtendedState::from_trimmed(&[]).into(),
            last_stop: None,
            last_event: 0,
            restarted_call: None,
            ignored_signals: self.thread(self.current).map_or(0, |old| old.ignored_signals),
        };
        self.users.insert(thread.space, 1);
        let before = self.threads.insert(self.current, thread);
        self.release(before);
        Ok(())
    }

    pub fn exit(&mut self) -> Result<()> {
        self.current()?;
        let thread = self.threads.remove(&self.current);
        self.release(thread);
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        ensure!(self.threads.len() < MAX_THREADS, damaged("it has too many threads at once"));
        Ok(())
    }

    fn add_space(&mut self, space: AddressSpace) -> SpaceId {
        self.spaces_made += 1;
        let id = SpaceId(self.spaces_made);
        self.spaces.insert(id, space);
        id
    }

    /// Drops a former thread's address space, unless others use it.
    fn release(&mut self, former: Option<ReplayedThread>) {
        let Some(ReplayedThread { space, .. }) = former else { return };
        let users = self.users.get_mut(&space).expect("its thread was counted");
        *users -= 1;
        if *users == 0 {
            self.users.remove(&space);
            self.spaces.remove(&space);
        }
    }
}

/// Has the kernel check a state from the trace, since `rrpage` loads it unchecked.
fn check_state(space: &AddressSpace, thread: &ReplayedThread) -> Result<()> {
    let task = space.host_to_read().stopped();
    task.set_registers(&thread.registers)
        .and_then(|()| task.set_extended_state(&thread.extended))
        .map_err(|error| {
            damaged(format_args!(
                "this CPU cannot take thread {}'s registers ({error})",
                thread.tid
            ))
        })
}

fn no_thread(id: ThreadId) -> anyhow::Error {
    damaged(format_args!("an event belongs to thread {}, which does not exist", id.0))
}

fn short_name(name: &[u8]) -> Rc<[u8]> {
    name[..name.len().min(NAME_LENGTH)].into()
}
