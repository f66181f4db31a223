//! Forks, and the processes that gdb holds beside the debugged one.
//!
//! At a fork gdb holds both processes, and then usually detaches from one. With `detach-on-fork off`
//! it keeps both, and believes that the one which it does not resume stands still. In a replay that
//! one keeps pace, so it is found as it is at the present moment, and may have ended.

use trace_format::ThreadId;

use super::Session;
use crate::debugger::{Debugger, Stop, StopReason, ThreadInfo};
use crate::gdb::breakpoints::Breakpoints;
use crate::gdb::inferior::HeldInferior;
use crate::gdb::plan::Report;

impl Session {
    /// To be called when gdb is told of a fork.
    pub(super) fn hold_child(&mut self, parent: ThreadId, pid: i32, shares_memory: bool) {
        let mut inferior = self.inferior.fork();
        inferior.threads.meet(ThreadInfo { id: ThreadId(0), tid: pid, name: Vec::new() });
        self.held.retain(|held| held.pid != pid);
        self.held.push(HeldInferior { pid, executable: self.debugger.executable().0, inferior });
        // gdb keeps its breakpoints out of memory until the child has stopped sharing that.
        if shares_memory {
            self.plan.queued.push_front((None, Report::VforkDone(parent)));
        }
    }

    /// Notes which process the client's next packets are about.
    pub fn address(&mut self, pid: i32, tid: Option<u64>) {
        self.addressed = self.held.iter().any(|held| held.pid == pid).then_some((pid, tid));
    }

    /// Whether the client's packets are about a process other than the debugged one.
    pub fn addresses_another(&self) -> bool {
        self.addressed.is_some()
    }

    /// The breakpoints of the process that the client addresses, with the debugger if they are in use.
    pub fn breakpoints(&mut self) -> (&mut Breakpoints, Option<&mut Debugger>) {
        match self.held.iter_mut().find(|held| self.addressed.is_some_and(|it| it.0 == held.pid)) {
            Some(held) => (&mut held.inferior.breakpoints, None),
            None => (&mut self.inferior.breakpoints, Some(&mut self.debugger)),
        }
    }

    /// Makes the process that the client addresses the debugged one. Fails with its id if it has ended.
    pub fn switch_to_addressed(&mut self) -> Result<(), i32> {
        let Some((pid, tid)) = self.addressed else { return Ok(()) };
        let place = self.held.iter().position(|held| held.pid == pid).ok_or(pid)?;
        let (old_pid, old_executable) = (self.debugger.pid(), self.debugger.executable().0);
        self.abandon_calls().and_then(|()| self.debugger.switch_to(pid)).map_err(|_| pid)?;
        let new = self.held.remove(place);
        let inferior = std::mem::replace(&mut self.inferior, new.inferior);
        self.held.push(HeldInferior { pid: old_pid, executable: old_executable, inferior });
        self.inferior.breakpoints.pass_all_on(&mut self.debugger);

        let thread = self.debugger.current_thread();
        self.select(tid.and_then(|tid| self.thread_with(tid)).unwrap_or(thread));
        (self.stop, self.addressed) = (Stop { thread, reason: StopReason::Step }, None);
        self.plan.queued.clear();
        if self.debugger.executable().0 != new.executable {
            let exec = Stop { thread: self.debugger.threads()[0].id, reason: StopReason::Exec };
            self.plan.queued.push_back((None, Report::Stop(exec)));
        }
        Ok(())
    }

    /// Forgets a process that gdb detaches from or kills. Returns false if gdb has no other.
    pub fn let_go(&mut self, pid: i32) -> bool {
        if pid == self.debugger.pid() {
            self.addressed = self.held.last().map(|held| (held.pid, None));
            let _ = self.switch_to_addressed();
        }
        let count = self.held.len();
        self.held.retain(|held| held.pid != pid);
        self.addressed = None;
        self.held.len() < count
    }

    pub fn holds_thread(&self, tid: u64) -> bool {
        let mut threads = self.held.iter().flat_map(|held| held.inferior.threads.all());
        threads.any(|known| known.is_alive && known.info.tid as u64 == tid)
    }
}
