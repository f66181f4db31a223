//! Requests to run forward. These only note what is asked, and the adapter then runs the replay.
//!
//! A signal that comes with a request is ignored, since the recording decides which are delivered.

use anyhow::{Context, Result};
use gdbstub::common::{Signal, Tid};
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::base::reverse_exec::{ReverseContOps, ReverseStepOps};

use super::supports;
use crate::debugger::Direction;
use crate::gdb::plan::Request;
use crate::gdb::session::Session;

impl MultiThreadResume for Session {
    fn clear_resume_actions(&mut self) -> Result<()> {
        self.plan.request = Request::new(Direction::Forward);
        Ok(())
    }

    fn set_resume_action_continue(&mut self, tid: Tid, _: Option<Signal>) -> Result<()> {
        let thread = self.thread_with(tid.get() as u64);
        self.plan.request.threads.extend(thread);
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    supports! {
        support_single_step: MultiThreadSingleStepOps<'_, Self>,
        support_reverse_step: ReverseStepOps<'_, Tid, Self>,
        support_reverse_cont: ReverseContOps<'_, Tid, Self>,
        support_scheduler_locking: MultiThreadSchedulerLockingOps<'_, Self>,
    }
}

impl MultiThreadSingleStep for Session {
    fn set_resume_action_step(&mut self, tid: Tid, _: Option<Signal>) -> Result<()> {
        let thread = self.thread_with(tid.get() as u64).context("there is no such thread")?;
        self.plan.request.threads.push(thread);
        self.plan.request.step = Some(thread);
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for Session {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        self.plan.request.is_locked = true;
        Ok(())
    }
}
