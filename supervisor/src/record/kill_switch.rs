//! Keeps a program that was attached to from running on with the recorder's changes and no tracer.
//!
//! `PTRACE_O_EXITKILL` does that, but would leave the [standby](super::pass_through::standby) nothing to save.
//! So while there is one, each process has a pair of sockets instead, which kills it once neither the tracer
//! nor the standby has them open.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use trace_format::ProcessId;

use super::model::{Owner, Process, Thread};
use super::table::Table;
use crate::sys::standby::kill_at_hangup;

#[derive(Default)]
pub struct KillSwitch {
    is_used: Cell<bool>,
    /// Either may be closed first, so each kills. Only a detach or the process's death drops them.
    sockets: Table<ProcessId, [UnixStream; 2]>,
    is_armed: Arc<AtomicBool>,
    is_idle: Arc<AtomicBool>,
}

impl KillSwitch {
    /// For the standby: whether any process has been changed, and whether the undo log is complete.
    pub fn flags(&self) -> [Arc<AtomicBool>; 2] {
        [self.is_armed.clone(), self.is_idle.clone()]
    }

    pub fn note_standby(&self) {
        self.is_used.set(true);
    }

    pub fn is_used(&self) -> bool {
        self.is_used.get()
    }

    /// For a process that is about to be changed.
    pub fn arm(&self, process: Process) -> io::Result<()> {
        if self.is_used() && self.sockets.get(process.id).is_none() {
            let sockets = <[_; 2]>::from(UnixStream::pair()?);
            self.sockets.set(process.id, sockets);
            self.is_armed.store(true, SeqCst);
            self.aim(process.id, process.pid)?;
        }
        Ok(())
    }

    pub fn disarm(&self) {
        self.sockets.select(|id, _| Some(id)).into_iter().for_each(|id| self.remove(id));
    }

    /// Says whether the recorder is asleep, with all that a detach needs in the undo log.
    pub fn set_idle(&self, is_idle: bool) {
        self.is_idle.store(is_idle, SeqCst);
    }

    fn aim(&self, id: ProcessId, pid: i32) -> io::Result<()> {
        let Some(sockets) = self.sockets.get(id) else { return Ok(()) };
        sockets.iter().try_for_each(|socket| kill_at_hangup(socket.as_fd(), pid))
    }

    fn remove(&self, id: ProcessId) {
        // The kernel has no reason to refuse this.
        let _ = self.aim(id, 0);
        self.sockets.remove(id);
    }
}

impl Owner for KillSwitch {
    fn inherit(&self, _: &Thread, child: &Thread) -> io::Result<()> {
        self.arm(child.process)
    }

    fn forget(&self, _: &Thread) {}

    fn forget_process(&self, process: Process) {
        self.remove(process.id);
    }
}
