//! The breakpoints and watchpoints that a client has inserted.
//!
//! A replay has one kind of breakpoint, and each watchpoint once. A client may put a software and a
//! hardware breakpoint at one address, and insert the same watchpoint several times. Changes
//! are passed on to the debugger, which is given only while their process is the debugged one.

use std::collections::{HashMap, HashSet};

use trace_format::Addr;

use crate::debugger::{Condition, Debugger, Watchpoint};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Software,
    Hardware,
}

#[derive(Default)]
pub struct Breakpoints {
    /// Each has its conditions, which are none for a breakpoint that always stops.
    inserted: HashMap<(Addr, Kind), Vec<Condition>>,
    ever_inserted: HashSet<Addr>,
    watchpoints: Vec<Watchpoint>,
}

impl Breakpoints {
    /// Whether the client has taken a breakpoint out of this place, as it does to step over one.
    pub fn was_removed(&self, address: Addr) -> bool {
        self.ever_inserted.contains(&address) && self.at(address).next().is_none()
    }

    pub fn is_software(&self, address: Addr) -> bool {
        self.inserted.contains_key(&(address, Kind::Software))
    }

    pub fn has_watchpoints(&self) -> bool {
        !self.watchpoints.is_empty()
    }

    /// It replaces any breakpoint of this kind at the address.
    pub fn insert(
        &mut self,
        debugger: Option<&mut Debugger>,
        address: Addr,
        kind: Kind,
        conditions: Vec<Condition>,
    ) {
        self.inserted.insert((address, kind), conditions);
        self.ever_inserted.insert(address);
        debugger.into_iter().for_each(|debugger| self.pass_on(debugger, address));
    }

    pub fn remove(&mut self, debugger: Option<&mut Debugger>, address: Addr, kind: Kind) {
        self.inserted.remove(&(address, kind));
        debugger.into_iter().for_each(|debugger| self.pass_on(debugger, address));
    }

    /// Says whether that memory can be watched.
    pub fn watch(&mut self, debugger: Option<&mut Debugger>, watchpoint: Watchpoint) -> bool {
        let is_accepted = self.watchpoints.contains(&watchpoint)
            || debugger.is_none_or(|debugger| debugger.insert_watchpoint(watchpoint));
        self.watchpoints.extend(is_accepted.then_some(watchpoint));
        is_accepted
    }

    pub fn unwatch(&mut self, debugger: Option<&mut Debugger>, watchpoint: Watchpoint) {
        if let Some(index) = self.watchpoints.iter().position(|it| *it == watchpoint) {
            self.watchpoints.swap_remove(index);
            if let Some(debugger) = debugger.filter(|_| !self.watchpoints.contains(&watchpoint)) {
                debugger.remove_watchpoint(watchpoint);
            }
        }
    }

    /// Those that a child starts with, as gdb sees it: the ones that it believes to be in memory.
    pub fn inherited(&self) -> Self {
        let mut inserted = self.inserted.clone();
        inserted.retain(|(_, kind), _| *kind == Kind::Software);
        Self { inserted, ever_inserted: self.ever_inserted.clone(), watchpoints: Vec::new() }
    }

    /// To be called when their process becomes the debugged one.
    pub fn pass_all_on(&self, debugger: &mut Debugger) {
        self.inserted.keys().for_each(|(address, _)| self.pass_on(debugger, *address));
        for (index, watchpoint) in self.watchpoints.iter().enumerate() {
            if !self.watchpoints[..index].contains(watchpoint) {
                debugger.insert_watchpoint(*watchpoint);
            }
        }
    }

    pub fn clear(&mut self, debugger: &mut Debugger) {
        let Self { inserted, watchpoints, .. } = std::mem::take(self);
        inserted.into_keys().for_each(|(address, _)| debugger.remove_breakpoint(address));
        watchpoints.into_iter().for_each(|watchpoint| debugger.remove_watchpoint(watchpoint));
    }

    /// The conditions of each breakpoint at an address.
    fn at(&self, address: Addr) -> impl Iterator<Item = &Vec<Condition>> {
        let kinds = [Kind::Software, Kind::Hardware].into_iter();
        kinds.filter_map(move |kind| self.inserted.get(&(address, kind)))
    }

    /// Gives the replay one breakpoint that stops wherever any of the client's would.
    fn pass_on(&self, debugger: &mut Debugger, address: Addr) {
        if self.at(address).next().is_none() {
            debugger.remove_breakpoint(address);
        } else if self.at(address).any(Vec::is_empty) {
            debugger.insert_breakpoint(address, Vec::new());
        } else {
            debugger.insert_breakpoint(address, self.at(address).flatten().cloned().collect());
        }
    }
}
