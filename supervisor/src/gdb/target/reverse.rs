//! Requests to run backward. These only note what is asked, and the adapter then runs the replay.

use anyhow::Result;
use gdbstub::common::Tid;
use gdbstub::target::ext::base::reverse_exec::{ReverseCont, ReverseStep};

use crate::gdb::plan::Request;
use crate::gdb::session::Session;

impl ReverseCont<Tid> for Session {
    fn reverse_cont(&mut self) -> Result<()> {
        self.plan.request = Request::backward(self.plan.sole_thread);
        Ok(())
    }
}

impl ReverseStep<Tid> for Session {
    /// The packet names no thread, and gdb names one beforehand only if no other is to run.
    /// Otherwise it means the thread whose frames it has just read.
    fn reverse_step(&mut self, _: Tid) -> Result<()> {
        self.plan.request = Request::backward(self.plan.sole_thread);
        self.plan.request.step = Some(self.plan.sole_thread.unwrap_or(self.selected));
        Ok(())
    }
}
