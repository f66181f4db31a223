//! Inserts and removes breakpoints and watchpoints.

use gdbstub::target::TargetResult;
use gdbstub::target::ext::breakpoints::*;
use trace_format::{Addr, Span};

use super::supports;
use crate::debugger::{Access, Watchpoint};
use crate::gdb::breakpoints::Kind;
use crate::gdb::session::Session;

impl Breakpoints for Session {
    supports! {
        support_sw_breakpoint: SwBreakpointOps<'_, Self>,
        support_hw_breakpoint: HwBreakpointOps<'_, Self>,
        support_hw_watchpoint: HwWatchpointOps<'_, Self>,
    }
}

impl SwBreakpoint for Session {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let (breakpoints, debugger) = self.breakpoints();
        breakpoints.insert(debugger, Addr(address), Kind::Software, Vec::new());
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let (breakpoints, debugger) = self.breakpoints();
        breakpoints.remove(debugger, Addr(address), Kind::Software);
        Ok(true)
    }
}

impl HwBreakpoint for Session {
    fn add_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let (breakpoints, debugger) = self.breakpoints();
        breakpoints.insert(debugger, Addr(address), Kind::Hardware, Vec::new());
        Ok(true)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let (breakpoints, debugger) = self.breakpoints();
        breakpoints.remove(debugger, Addr(address), Kind::Hardware);
        Ok(true)
    }
}

impl HwWatchpoint for Session {
    fn add_hw_watchpoint(
        &mut self,
        start: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let (breakpoints, debugger) = self.breakpoints();
        Ok(breakpoints.watch(debugger, watchpoint(start, length, kind)))
    }

    fn remove_hw_watchpoint(
        &mut self,
        start: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let (breakpoints, debugger) = self.breakpoints();
        breakpoints.unwatch(debugger, watchpoint(start, length, kind));
        Ok(true)
    }
}

fn watchpoint(start: u64, length: u64, kind: WatchKind) -> Watchpoint {
    let access = match kind {
        WatchKind::Write => Access::Write,
        WatchKind::Read => Access::Read,
        WatchKind::ReadWrite => Access::ReadOrWrite,
    };
    Watchpoint { range: Span { start: Addr(start), length }, access }
}
