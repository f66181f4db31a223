//! Passes breakpoints and watchpoints on to the replay.

use std::collections::HashSet;

use gdbstub::target::TargetResult;
use gdbstub::target::ext::breakpoints::*;
use trace_format::{Addr, Span};

use super::target::{Inferior, supports};
use crate::debugger::{Access, Watchpoint};

/// A replay has one sort of breakpoint, but a debugger may put one of each at an address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Sort {
    Software,
    Hardware,
}

#[derive(Default)]
pub struct Inserted {
    now: HashSet<(Addr, Sort)>,
    ever: HashSet<Addr>,
    watchpoints: Vec<Watchpoint>,
}

impl Inserted {
    /// Whether there was a breakpoint here that the debugger has taken out, as it does to step over.
    pub fn is_lifted(&self, address: Addr) -> bool {
        self.ever.contains(&address) && !self.has(address)
    }

    pub fn is_software(&self, address: Addr) -> bool {
        self.now.contains(&(address, Sort::Software))
    }

    fn has(&self, address: Addr) -> bool {
        self.is_software(address) || self.now.contains(&(address, Sort::Hardware))
    }
}

impl Inferior {
    pub fn remove_all_breakpoints(&mut self) {
        let Inserted { now, watchpoints, .. } = std::mem::take(&mut self.inserted);
        let addresses: HashSet<_> = now.into_iter().map(|(address, _)| address).collect();
        addresses.into_iter().for_each(|address| self.debugger.remove_breakpoint(address));
        watchpoints.into_iter().for_each(|watchpoint| self.debugger.remove_watchpoint(watchpoint));
    }

    fn add_breakpoint(&mut self, address: Addr, sort: Sort) -> TargetResult<bool, Self> {
        if !self.inserted.has(address) {
            self.debugger.insert_breakpoint(address);
        }
        self.inserted.now.insert((address, sort));
        self.inserted.ever.insert(address);
        Ok(true)
    }

    fn remove_breakpoint(&mut self, address: Addr, sort: Sort) -> TargetResult<bool, Self> {
        if self.inserted.now.remove(&(address, sort)) && !self.inserted.has(address) {
            self.debugger.remove_breakpoint(address);
        }
        Ok(true)
    }
}

impl Breakpoints for Inferior {
    supports! {
        support_sw_breakpoint: SwBreakpointOps<'_, Self>,
        support_hw_breakpoint: HwBreakpointOps<'_, Self>,
        support_hw_watchpoint: HwWatchpointOps<'_, Self>,
    }
}

impl SwBreakpoint for Inferior {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.add_breakpoint(Addr(address), Sort::Software)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.remove_breakpoint(Addr(address), Sort::Software)
    }
}

impl HwBreakpoint for Inferior {
    fn add_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.add_breakpoint(Addr(address), Sort::Hardware)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.remove_breakpoint(Addr(address), Sort::Hardware)
    }
}

impl HwWatchpoint for Inferior {
    fn add_hw_watchpoint(
        &mut self,
        start: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let watchpoint = watchpoint(start, length, kind);
        let is_accepted = self.inserted.watchpoints.contains(&watchpoint)
            || self.debugger.insert_watchpoint(watchpoint);
        self.inserted.watchpoints.extend(is_accepted.then_some(watchpoint));
        Ok(is_accepted)
    }

    fn remove_hw_watchpoint(
        &mut self,
        start: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let (watchpoint, inserted) =
            (watchpoint(start, length, kind), &mut self.inserted.watchpoints);
        if let Some(index) = inserted.iter().position(|it| *it == watchpoint) {
            inserted.swap_remove(index);
            if !inserted.contains(&watchpoint) {
                self.debugger.remove_watchpoint(watchpoint);
            }
        }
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
