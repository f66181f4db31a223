//! The process's threads, as the protocol names them.

use anyhow::Result;
use gdbstub::common::Tid;
use trace_format::{Registers, ThreadId};

use super::Session;
use crate::debugger::StopReason;
use crate::gdb::threads::{KnownThread, KnownThreads};
use crate::gdb::xml;

impl Session {
    pub fn thread_with(&self, tid: u64) -> Option<ThreadId> {
        self.debugger.threads().iter().find(|it| it.tid as u64 == tid).map(|thread| thread.id)
    }

    pub fn tid_of(&self, thread: ThreadId) -> Option<i32> {
        self.debugger.threads().iter().find(|it| it.id == thread).map(|thread| thread.tid)
    }

    /// Like [`Self::tid_of`], but it also knows the threads that gdb has met at other moments.
    fn known_tid(&self, thread: ThreadId) -> i32 {
        let mut known = self.known_threads.all().iter().map(|known| &known.info);
        let tid = self.tid_of(thread).or_else(|| Some(known.find(|it| it.id == thread)?.tid));
        tid.unwrap_or(self.debugger.pid())
    }

    pub fn select(&mut self, thread: ThreadId) {
        (self.inspected, self.selected) = (Some(thread), thread);
    }

    /// The client has chosen a thread that is not alive, or any thread, which changes nothing.
    pub fn inspect_absent_thread(&mut self, tid: Option<u64>) {
        if self.known_threads.all().iter().any(|known| Some(known.info.tid as u64) == tid) {
            self.inspected = None;
        }
    }

    /// The thread's id for `gdbstub`.
    pub fn protocol_id(&self, thread: ThreadId) -> Tid {
        Tid::new(self.known_tid(thread) as u32 as usize).unwrap_or(Tid::MAX)
    }

    /// The thread's name in a packet.
    pub fn protocol_name(&self, thread: ThreadId) -> String {
        self.spell(self.known_tid(thread))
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
    pub fn thread_list(&mut self) -> String {
        if !self.client.is_gdb {
            self.known_threads = KnownThreads::default();
        }
        self.known_threads.update(self.debugger.threads());
        let threads = self.known_threads.all().iter().filter(|_| self.is_alive);
        let elements = threads.map(|KnownThread { info, is_alive }| {
            let (id, name) = (self.spell(info.tid), xml::attribute(&info.name));
            match is_alive {
                true => format!(r#"<thread id="{id}" name="{name}"/>"#),
                false => format!(r#"<thread id="{id}">{name}: not alive at this moment</thread>"#),
            }
        });
        format!("<threads>{}</threads>", elements.collect::<String>())
    }

    /// The bytes of each of the inspected thread's registers. They are zero if it is not alive.
    pub fn register_values(&mut self) -> Result<Vec<Vec<u8>>> {
        let Some(thread) = self.inspected else {
            return Ok(self.register_table.values(&Registers::default(), &[]));
        };
        let general = self.debugger.registers(thread)?;
        Ok(self.register_table.values(&general, self.debugger.extended_state(thread)?.area()))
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
