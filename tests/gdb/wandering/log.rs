//! All threads' states in the order in which they happened, and where a command must stop in them.

use super::Addresses;
use super::commands::{Command, Condition};

const RCX: usize = 2;
const RDI: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub thread: String,
    pub signal: Option<String>,
    /// The number of the last event, which orders the states of different threads.
    pub event: u64,
    pub ip: u64,
    pub registers: String,
    pub watched: String,
}

fn word(digits: &str, index: usize) -> u64 {
    u64::from_str_radix(&digits[16 * index..][..16], 16).unwrap().swap_bytes()
}

impl State {
    pub fn register(&self, number: usize) -> u64 {
        word(&self.registers, number)
    }

    pub fn counter(&self, index: usize) -> u64 {
        word(&self.watched, index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The thread is about to run an instruction.
    Runs,
    /// The same, on getting its turn back after `Preempted`. A forward step does not end here.
    Resumes,
    /// It is about to run `rdtsc`, which is an event: its turn may end once that is done.
    ReadsClock,
    /// It loses its turn, or is about to get a signal from another thread.
    Preempted,
    GetsSignal,
}

pub struct Log {
    pub entries: Vec<(Role, State)>,
    pub addresses: Addresses,
}

impl Log {
    pub fn new(mut entries: Vec<(Role, State)>, addresses: Addresses) -> Self {
        entries.sort_by_key(|(role, state)| (state.event, *role != Role::GetsSignal));
        for index in 1..entries.len() {
            if entries[index].0 == Role::Resumes {
                entries[index].1.watched = entries[index - 1].1.watched.clone();
            }
        }
        Self { entries, addresses }
    }

    pub fn state(&self, at: usize) -> &State {
        &self.entries[at].1
    }

    /// The entries around this one, to show with a failure.
    pub fn excerpt(&self, at: usize) -> String {
        let near = self.entries.iter().enumerate().skip(at.saturating_sub(3)).take(7);
        let lines = near.map(|(at, (role, State { thread, event, ip, .. }))| {
            format!("{at}: {role:?} in {thread} at {ip:#x} after event {event}\n")
        });
        lines.chain(["\n".into()]).collect()
    }

    fn runs(&self, at: usize) -> bool {
        matches!(self.entries[at].0, Role::Runs | Role::Resumes | Role::ReadsClock)
    }

    fn is_breakpoint(&self, at: usize, command: &Command) -> bool {
        let holds = |conditions: &Vec<Condition>| {
            conditions.is_empty() || conditions.iter().any(|it| it.holds(self.state(at)))
        };
        self.runs(at) && command.breakpoints.get(&self.state(at).ip).is_some_and(holds)
    }

    /// Whether this entry's instruction sets off a watchpoint.
    pub fn is_watched(&self, at: usize, command: &Command) -> bool {
        let (state, Addresses { load, store, add, fill, .. }) = (self.state(at), self.addresses);
        let reads = [load, add].contains(&state.ip);
        let writes = [store, add, fill].contains(&state.ip);
        let start = state.register(RDI);
        let end = start.wrapping_add(if state.ip == fill { state.register(RCX) } else { 8 });
        let mut overlapping =
            command.watchpoints.iter().filter(|it| it.range.start < end && start < it.range.end);
        self.runs(at) && overlapping.any(|it| it.reads && reads || it.writes && writes)
    }

    /// Where a command from entry `from` stops, unless it leaves the log.
    pub fn expect(&self, from: usize, command: &Command) -> Option<usize> {
        let entries = &self.entries;
        let is_stepped = |at: usize| command.step.as_ref() == Some(&entries[at].1.thread);
        if command.backward {
            // The instruction that faulted was never done, so there is nothing of it to undo.
            let faulted = |at: usize| {
                let own = (at + 1..=from).rfind(|later| is_stepped(*later));
                own.is_some_and(|own| {
                    entries[own].0 == Role::GetsSignal && entries[own].1.ip == entries[at].1.ip
                })
            };
            (0..from).rfind(|&at| match is_stepped(at) {
                true => self.runs(at) && !faulted(at),
                false if entries[at].0 == Role::GetsSignal => {
                    command.step.is_none() && !command.passes_signals
                }
                false => self.is_breakpoint(at, command) || self.is_watched(at, command),
            })
        } else {
            // A thread that lost its turn after `rdtsc` already stands at its next entry.
            let last = (0..=from).rfind(|at| is_stepped(*at));
            let waits = last.is_some_and(|at| at < from && entries[at].0 == Role::ReadsClock);
            let stands = (from + 1..entries.len()).find(|at| is_stepped(*at)).filter(|_| waits);
            (from + 1..entries.len()).find(|&at| match entries[at].0 {
                Role::GetsSignal => is_stepped(at) || !command.passes_signals,
                _ if stands == Some(at) => false,
                Role::Resumes if is_stepped(at) => false,
                _ => {
                    is_stepped(at)
                        || self.is_breakpoint(at, command)
                        || self.is_watched(at - 1, command)
                }
            })
        }
    }
}
