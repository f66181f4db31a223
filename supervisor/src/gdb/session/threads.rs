//! The process's threads, as the protocol names them.

use anyhow::Result;
use gdbstub::common::Tid;
use trace_format::ThreadId;

use super::Session;
use crate::debugger::StopReason;
use crate::gdb::xml;

impl Session {
    pub fn thread_with(&self, tid: u64) -> Option<ThreadId> {
        self.debugger.threads().iter().find(|it| it.tid as u64 == tid).map(|thread| thread.id)
    }

    pub fn tid_of(&self, thread: ThreadId) -> Option<i32> {
        self.debugger.threads().iter().find(|it| it.id == thread).map(|thread| thread.tid)
    }

    pub fn select(&mut self, thread: ThreadId) {
        (self.inspected, self.selected) = (thread, thread);
    }

    /// The thread's id for `gdbstub`.
    pub fn protocol_id(&self, thread: ThreadId) -> Tid {
        let tid = self.tid_of(thread).unwrap_or(self.debugger.pid());
        Tid::new(tid as u32 as usize).unwrap_or(Tid::MAX)
    }

    /// The thread's name in a packet.
    pub fn protocol_name(&self, thread: ThreadId) -> String {
        self.spell(self.tid_of(thread).unwrap_or(self.debugger.pid()))
    }

    /// It uses whole bytes, as `gdbstub` does, since some clients compare the names as text.
    fn spell(&self, tid: i32) -> String {
        let digits =
            |id: i32| hex::encode(&id.to_be_bytes()[(id.leading_zeros() as usize / 8).min(3)..]);
        match self.client.is_multiprocess {
            true => format!("p{}.{}", digits(self.debugger.pid()), digits(tid)),
            false => digits(tid),
        }
    }

    /// The document from which a client learns the threads and their names.
    pub fn thread_list(&self) -> String {
        let threads = self.debugger.threads().into_iter().filter(|_| self.is_alive);
        let elements = threads.map(|thread| {
            let (id, name) = (self.spell(thread.tid), xml::attribute(&thread.name));
            format!(r#"<thread id="{id}" name="{name}"/>"#)
        });
        format!("<threads>{}</threads>", elements.collect::<String>())
    }

    /// The bytes of each of the inspected thread's registers.
    pub fn register_values(&mut self) -> Result<Vec<Vec<u8>>> {
        let general = self.debugger.registers(self.inspected)?;
        let extended = self.debugger.extended_state(self.inspected)?;
        Ok(self.register_table.values(&general, extended.area()))
    }

    /// The selected thread's `$_siginfo`. gdb saves that before it calls a function.
    pub fn signal_info(&mut self) -> Option<Vec<u8>> {
        self.expects_call = true;
        match self.stop.reason {
            StopReason::Signal(info) if self.selected == self.stop.thread => Some(info.0.into()),
            _ => None,
        }
    }

    pub fn is_at_software_breakpoint(&mut self, thread: ThreadId) -> bool {
        self.debugger.registers(thread).is_ok_and(|it| self.breakpoints.is_software(it.ip()))
    }
}
