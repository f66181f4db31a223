//! Threads and processes, and the events that start and end them.

use std::rc::Rc;

use anyhow::{Result, ensure};
use trace_format::{Exec, ObjectId, ProcessId, Registers, Spawn, ThreadId};

use super::Replayer;
use super::error::senseless;
use super::space::{Space, SpaceId};
use crate::tracee::ExtendedState;

/// The kernel keeps no more of a thread's name.
const NAME_LENGTH: usize = 15;

/// Several times what the recorder allows at once.
pub const MAX_THREADS: usize = 1 << 16;

/// The segment selectors of 64-bit programs.
const USER_CODE: u64 = 0x33;
const USER_DATA: u64 = 0x2b;

#[derive(Clone)]
pub struct Thread {
    /// As recorded.
    pub tid: i32,
    pub name: Rc<[u8]>,
    pub process: Rc<Process>,
    pub space: SpaceId,
    pub registers: Registers,
    pub extended: Rc<ExtendedState>,
    /// The index of the latest stop that it reached in its present program.
    pub last_stop: Option<u64>,
    /// That stop's event number.
    pub last_event: u64,
}

/// A process while it runs one program.
#[derive(Clone)]
pub struct Process {
    pub id: ProcessId,
    /// As recorded.
    pub pid: i32,
    pub executable: ObjectId,
    pub path: Rc<[u8]>,
    pub auxv: Rc<[u8]>,
}

impl Thread {
    pub fn rename(&mut self, name: &[u8]) {
        self.name = name[..name.len().min(NAME_LENGTH)].into();
    }
}

fn no_thread(id: ThreadId) -> anyhow::Error {
    senseless(format_args!("an event belongs to thread {}, which does not exist", id.0))
}

impl Replayer {
    /// The thread that the next event belongs to.
    pub fn thread(&self) -> Result<&Thread> {
        self.state.threads.get(&self.state.current).ok_or_else(|| no_thread(self.state.current))
    }

    /// The current thread, and its address space.
    pub fn current(&mut self) -> Result<(&mut Thread, &mut Space)> {
        let id = self.state.current;
        let thread = self.state.threads.get_mut(&id).ok_or_else(|| no_thread(id))?;
        let space = self.state.spaces.get_mut(&thread.space).expect("its thread keeps it");
        Ok((thread, space))
    }

    pub(super) fn spawn(&mut self, spawn: &Spawn) -> Result<()> {
        let exists = self.state.threads.contains_key(&spawn.thread);
        ensure!(!exists, senseless(format_args!("thread {} starts twice", spawn.thread.0)));
        self.check_room()?;
        let (parent, space) = self.current()?;
        let mut child = Thread { tid: spawn.tid, last_stop: None, ..parent.clone() };
        child.registers =
            Registers { rax: 0, rsp: spawn.rsp, fs_base: spawn.fs_base, ..parent.registers };
        check_state(space, &child)?;
        if spawn.process != parent.process.id {
            let process =
                Process { id: spawn.process, pid: spawn.pid, ..(*parent.process).clone() };
            child.process = process.into();
        }
        if !spawn.shares_memory {
            let copy = space.clone();
            child.space = self.add_space(copy);
        }
        self.state.threads.insert(spawn.thread, child);
        Ok(())
    }

    pub(super) fn exec(&mut self, exec: &Exec) -> Result<()> {
        let changes_process = self.thread().is_ok_and(|thread| thread.process.id != exec.process);
        ensure!(!changes_process, senseless("an exec moves a thread to another process"));
        self.check_room()?;
        let path = self.state.objects.path(exec.executable).unwrap_or_default();
        let Exec { process: id, pid, executable, auxv, .. } = *exec;
        let process = Process { id, pid, executable, path: path.clone(), auxv: auxv.0.into() };
        let mut thread = Thread {
            tid: pid,
            name: Rc::default(),
            process: process.into(),
            space: self.add_space(self.blank.clone()),
            registers: Registers { cs: USER_CODE, ss: USER_DATA, ..Registers::default() },
            extended: ExtendedState::from_trimmed(&[]).into(),
            last_stop: None,
            last_event: 0,
        };
        thread.rename(path.rsplit(|byte| *byte == b'/').next().unwrap_or_default());
        let before = self.state.threads.insert(self.state.current, thread);
        self.release(before);
        Ok(())
    }

    pub(super) fn exit(&mut self) -> Result<()> {
        self.thread()?;
        let thread = self.state.threads.remove(&self.state.current);
        self.release(thread);
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        ensure!(
            self.state.threads.len() < MAX_THREADS,
            senseless("it has too many threads at once")
        );
        Ok(())
    }

    fn add_space(&mut self, space: Space) -> SpaceId {
        let id = SpaceId(self.state.index);
        self.state.spaces.insert(id, space);
        id
    }

    /// Drops a former thread's address space, unless others use it.
    fn release(&mut self, former: Option<Thread>) {
        if let Some(Thread { space, .. }) = former
            && !self.state.threads.values().any(|thread| thread.space == space)
        {
            self.state.spaces.remove(&space);
        }
    }
}

/// Has the kernel check a state from the trace, since `rrpage` loads it unchecked.
pub fn check_state(space: &Space, thread: &Thread) -> Result<()> {
    let task = space.view().stopped();
    task.set_registers(&thread.registers)
        .and_then(|()| task.set_extended_state(&thread.extended))
        .map_err(|error| {
            senseless(format_args!(
                "this CPU cannot take thread {}'s registers ({error})",
                thread.tid
            ))
        })
}
