//! Threads, registers and memory.
//!
//! The adapter keeps track of which thread a client inspects, so the one that `gdbstub` names in
//! these calls is not used.

use anyhow::Result;
use gdbstub::common::Tid;
use gdbstub::target::ext::base::multithread::{MultiThreadBase, MultiThreadResumeOps};
use gdbstub::target::ext::base::single_register_access::SingleRegisterAccessOps;
use gdbstub::target::{TargetError, TargetResult};
use trace_format::Addr;

use super::arch::RegisterValues;
use super::supports;
use crate::gdb::registers::BASELINE_COUNT;
use crate::gdb::session::Session;

impl MultiThreadBase for Session {
    fn read_registers(&mut self, values: &mut RegisterValues, _: Tid) -> TargetResult<(), Self> {
        values.0 = self.register_values().map_err(drop)?;
        // A Ctrl-C can keep gdb from reading the description, and it would then reject any more than
        // these. It asks for the others one by one.
        if self.client.is_gdb {
            values.0.truncate(BASELINE_COUNT);
        }
        Ok(())
    }

    fn write_registers(&mut self, values: &RegisterValues, _: Tid) -> TargetResult<(), Self> {
        let bytes = values.0.concat();
        Ok(self.set_registers(self.register_table.split(&bytes)).map_err(drop)?)
    }

    fn read_addrs(&mut self, start: u64, buffer: &mut [u8], _: Tid) -> TargetResult<usize, Self> {
        match self.read_memory(Addr(start), buffer) {
            0 => Err(TargetError::NonFatal),
            length => Ok(length),
        }
    }

    fn write_addrs(&mut self, start: u64, bytes: &[u8], _: Tid) -> TargetResult<(), Self> {
        Ok(self.write_memory(Addr(start), bytes).map_err(drop)?)
    }

    fn list_active_threads(&mut self, list: &mut dyn FnMut(Tid)) -> Result<()> {
        let threads = self.debugger.threads().into_iter();
        threads.filter_map(|thread| Tid::new(thread.tid as usize)).for_each(list);
        Ok(())
    }

    /// gdb asks this when the user selects a thread, and may send nothing else to say so.
    fn is_thread_alive(&mut self, tid: Tid) -> Result<bool> {
        let thread = self.thread_with(tid.get() as u64);
        self.selected = thread.unwrap_or(self.selected);
        Ok(thread.is_some() || self.holds_thread(tid.get() as u64))
    }

    supports! {
        support_resume: MultiThreadResumeOps<'_, Self>,
        support_single_register_access: SingleRegisterAccessOps<'_, Tid, Self>,
    }
}
