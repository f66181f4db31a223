//! Passes breakpoints and watchpoints on to the replay.

use std::collections::{HashMap, HashSet};

use gdbstub::target::TargetResult;
use gdbstub::target::ext::breakpoints::*;
use trace_format::{Addr, Span};

use super::conditions;
use super::link::{number, split};
use super::target::{Inferior, supports};
use crate::debugger::{Access, Watchpoint};
use crate::executor::Condition;

/// A replay has one sort of breakpoint, but a debugger may put one of each at an address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Sort {
    Software,
    Hardware,
}

#[derive(Default)]
pub struct Inserted {
    /// Each with its conditions, if any.
    now: HashMap<(Addr, Sort), Vec<Condition>>,
    ever: HashSet<Addr>,
    watchpoints: Vec<Watchpoint>,
}

impl Inserted {
    /// Whether there was a breakpoint here that the debugger has taken out, as it does to step over.
    pub fn is_lifted(&self, address: Addr) -> bool {
        self.ever.contains(&address) && !self.has(address)
    }

    pub fn is_software(&self, address: Addr) -> bool {
        self.now.contains_key(&(address, Sort::Software))
    }

    fn has(&self, address: Addr) -> bool {
        self.is_software(address) || self.now.contains_key(&(address, Sort::Hardware))
    }
}

impl Inferior {
    pub fn remove_all_breakpoints(&mut self) {
        let Inserted { now, watchpoints, .. } = std::mem::take(&mut self.inserted);
        let addresses: HashSet<_> = now.into_keys().map(|(address, _)| address).collect();
        addresses.into_iter().for_each(|address| self.debugger.remove_breakpoint(address));
        watchpoints.into_iter().for_each(|watchpoint| self.debugger.remove_watchpoint(watchpoint));
    }

    /// `0,ADDRESS,KIND;CONDITIONS`, or `1` for the hardware sort. gdb tests the conditions again at
    /// a stop, so any that cannot be compiled are simply left to it.
    pub fn add_conditional_breakpoint(&mut self, request: &[u8]) -> Option<()> {
        let (place, list) = split(request, b';');
        let (sort, place) = split(place, b',');
        let sort = if sort == b"0" { Sort::Software } else { Sort::Hardware };
        let address = Addr(number(split(place, b',').0)?);
        self.set_breakpoint(
            address,
            sort,
            Some(conditions::parse(address, list).unwrap_or_default()),
        );
        Some(())
    }

    /// Inserts, replaces or, for `None`, removes it.
    fn set_breakpoint(&mut self, address: Addr, sort: Sort, conditions: Option<Vec<Condition>>) {
        let Inserted { now, ever, .. } = &mut self.inserted;
        now.remove(&(address, sort));
        if let Some(conditions) = conditions {
            now.insert((address, sort), conditions);
            ever.insert(address);
        }
        let sorts = [Sort::Software, Sort::Hardware];
        let lists: Vec<_> =
            sorts.iter().filter_map(|it| now.get(&(address, *it)).cloned()).collect();
        if lists.is_empty() {
            self.debugger.remove_breakpoint(address);
        } else if lists.iter().any(Vec::is_empty) {
            self.debugger.insert_breakpoint(address, Vec::new());
        } else {
            self.debugger.insert_breakpoint(address, lists.concat());
        }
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
        self.set_breakpoint(Addr(address), Sort::Software, Some(Vec::new()));
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.set_breakpoint(Addr(address), Sort::Software, None);
        Ok(true)
    }
}

impl HwBreakpoint for Inferior {
    fn add_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.set_breakpoint(Addr(address), Sort::Hardware, Some(Vec::new()));
        Ok(true)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        self.set_breakpoint(Addr(address), Sort::Hardware, None);
        Ok(true)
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
