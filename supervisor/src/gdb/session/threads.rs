//! The process's threads, as the protocol names them.

use anyhow::Result;
use gdbstub::common::Tid;
use linux_raw_sys::errno::ENOSYS;
use trace_format::{Registers, ThreadId};

use super::Session;
use crate::debugger::{SignalInfo, StopReason};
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
        let mut known = self.inferior.threads.all().iter().map(|known| &known.info);
        let tid = self.tid_of(thread).or_else(|| Some(known.find(|it| it.id == thread)?.tid));
        tid.unwrap_or(self.debugger.pid())
    }

    pub fn select(&mut self, thread: ThreadId) {
        (self.inspected, self.selected) = (Some(thread), thread);
    }

    /// The client has chosen a thread that is not alive, or any thread, which changes nothing.
    pub fn inspect_absent_thread(&mut self, tid: Option<u64>) {
        if self.inferior.threads.all().iter().any(|known| Some(known.info.tid as u64) == tid) {
            self.inspected = None;
        }
    }

    /// The thread's id for `gdbstub`.
    pub fn protocol_id(&self, thread: ThreadId) -> Tid {
        Tid::new(self.known_tid(thread) as u32 as usize).unwrap_or(Tid::MAX)
    }

    /// The thread's name in a packet.
    pub fn protocol_name(&self, thread: ThreadId) -> String {
        self.spell(self.debugger.pid(), self.known_tid(thread))
    }

    /// It uses whole bytes, as `gdbstub` does, since some clients compare the names as text.
    pub fn spell(&self, pid: i32, tid: i32) -> String {
        let digits =
            |id: i32| hex::encode(&id.to_be_bytes()[(id.leading_zeros() as usize / 8).min(3)..]);
        match self.client.is_multiprocess {
            true => format!("p{}.{}", digits(pid), digits(tid)),
            false => digits(tid),
        }
    }

    /// The document from which a client learns the threads and their names.
    pub fn thread_list(&mut self) -> String {
        if !self.client.is_gdb {
            self.inferior.threads = KnownThreads::default();
        }
        self.inferior.threads.update(self.debugger.threads());
        let own = self.is_alive.then_some((self.debugger.pid(), &self.inferior));
        let mut list = String::from("<threads>");
        for (pid, inferior) in
            own.into_iter().chain(self.held.iter().map(|it| (it.pid, &it.inferior)))
        {
            for KnownThread { info, is_alive } in inferior.threads.all() {
                let (id, name) = (self.spell(pid, info.tid), xml::attribute(&info.name));
                list += &match is_alive {
                    true => format!(r#"<thread id="{id}" name="{name}"/>"#),
                    false => {
                        format!(r#"<thread id="{id}">{name}: not alive at this moment</thread>"#)
                    }
                };
            }
        }
        list + "</threads>"
    }

    /// The bytes of each of the inspected thread's registers. They are zero if it is not alive.
    pub fn register_values(&self) -> Result<Vec<Vec<u8>>> {
        let Some(thread) = self.inspected.filter(|_| !self.addresses_another()) else {
            return Ok(self.register_table.values(&Registers::default(), &[]));
        };
        let mut general = self.debugger.registers(thread)?;
        // These are as the kernel shows them to a debugger.
        match self.stop.reason {
            _ if thread != self.stop.thread || self.debugger.is_in_copy() => {}
            StopReason::SyscallEntry(number) => {
                (general.orig_rax, general.rax) = (number.into(), u64::from(ENOSYS).wrapping_neg());
            }
            StopReason::SyscallReturn(number) => general.orig_rax = number.into(),
            _ => {}
        }
        Ok(self.register_table.values(&general, self.debugger.extended_state(thread)?.area()))
    }

    /// The selected thread's `$_siginfo`.
    pub fn signal_info(&self) -> Option<SignalInfo> {
        let (thread, info) = match self.stop.reason {
            StopReason::Signal(info) => (self.stop.thread, info),
            _ => self.debugger.fatal_signal()?,
        };
        (thread == self.selected).then_some(info)
    }

    pub fn is_at_software_breakpoint(&self, thread: ThreadId) -> bool {
        self.debugger
            .registers(thread)
            .is_ok_and(|it| self.inferior.breakpoints.is_software(it.ip()))
    }
}
