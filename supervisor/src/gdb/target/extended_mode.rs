//! gdb's `run` and `kill`. No process starts or ends: the replay goes to another moment.

use anyhow::{Context, Result};
use gdbstub::common::Pid;
use gdbstub::target::ext::extended_mode::*;
use gdbstub::target::{TargetError, TargetResult};

use super::supports;
use crate::gdb::session::Session;

impl ExtendedMode for Session {
    fn run(&mut self, _: Option<&[u8]>, arguments: Args<'_, '_>) -> TargetResult<Pid, Self> {
        let words: Vec<_> = arguments.map(String::from_utf8_lossy).collect();
        self.start_at(words.join(" ").trim()).map_err(drop)?;
        Ok(self.current_active_pid().map_err(drop)?)
    }

    fn restart(&mut self) -> Result<()> {
        self.start_at("")
    }

    fn attach(&mut self, _: Pid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    fn query_if_attached(&mut self, _: Pid) -> TargetResult<AttachKind, Self> {
        Ok(AttachKind::Run)
    }

    fn kill(&mut self, _: Option<Pid>) -> TargetResult<ShouldTerminate, Self> {
        self.is_alive = false;
        Ok(ShouldTerminate::No)
    }

    supports!(support_current_active_pid: CurrentActivePidOps<'_, Self>);
}

impl CurrentActivePid for Session {
    fn current_active_pid(&mut self) -> Result<Pid> {
        Pid::new(self.debugger.pid() as u32 as usize).context("the process has no pid")
    }
}
