//! All threads' states in the order in which they happened, and where a command must stop in them.

use super::Addresses;
use super::commands::{Command, Condition};

const RAX: usize = 0;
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
    /// It is about to run `rdtsc` or a trapped instruction, which is an event: its turn may end once
    /// that is done.
    RunsEvent,
    /// Both of the last two.
    ResumesAtEvent,
    MakesSyscall,
    /// What it runs from here to its next entry is not in the log.
    EntersLoader,
    /// It loses its turn, or is about to get a signal from another thread.
    Preempted,
    GetsSignal,
}

/// A stop at the start or the end of a syscall.
#[derive(Debug, PartialEq)]
pub struct Caught {
    pub number: u64,
    pub is_return: bool,
    pub state: State,
}

pub struct Log {
    pub syscalls: Vec<Caught>,
    pub entries: Vec<(Role, State)>,
    pub addresses: Addresses,
}

impl Log {
    pub fn new(
        mut entries: Vec<(Role, State)>,
        syscalls: Vec<Caught>,
        addresses: Addresses,
    ) -> Self {
        entries.sort_by_key(|(role, state)| (state.event, *role != Role::GetsSignal));
        for index in 1..entries.len() {
            if matches!(entries[index].0, Role::Resumes | Role::ResumesAtEvent) {
                entries[index].1.watched = entries[index - 1].1.watched.clone();
            }
        }
        Self { syscalls, entries, addresses }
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

    /// An instruction that is an event, after which its thread waits while another gets a signal.
    pub fn trap_before_signal_to_another(&self) -> Option<usize> {
        (1..self.entries.len()).find(|&at| {
            let (role, State { thread, ip, .. }) = &self.entries[at];
            let mut others = self.entries[at + 1..].iter().take_while(|it| it.1.thread != *thread);
            matches!(role, Role::RunsEvent | Role::ResumesAtEvent)
                && others.any(|it| it.0 == Role::GetsSignal)
                && !self.is_in_c_library(*ip)
        })
    }

    fn runs(&self, at: usize) -> bool {
        !matches!(self.entries[at].0, Role::Preempted | Role::GetsSignal)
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

    /// Checks that each `syscall` instruction that stepping met was caught, with its number.
    pub fn check_syscalls(&self) {
        let made = self.entries.iter().filter(|(role, _)| *role == Role::MakesSyscall);
        assert!(made.clone().count() > 20);
        for (_, before) in made {
            let is_it = |it: &Caught| {
                (it.state.event, it.state.ip, it.number, it.is_return)
                    == (before.event + 1, before.ip + 2, before.register(RAX), false)
            };
            // A call that the kernel restarts is caught only the first time.
            let is_its_start =
                |it: &&Caught| it.state.thread == before.thread && it.state.event <= before.event;
            let is_restart = self
                .syscalls
                .iter()
                .rfind(is_its_start)
                .is_some_and(|it| !it.is_return && it.state.ip == before.ip + 2);
            assert!(is_restart || self.syscalls.iter().any(is_it), "{before:x?} was not caught");
        }
    }

    /// The syscalls that a command stops at on its way. It is `None` if one returns so close to an
    /// end of the way that the log cannot tell on which side.
    pub fn syscalls_between(
        &self,
        from: usize,
        to: usize,
        command: &Command,
    ) -> Option<Vec<&Caught>> {
        let [first, last] = [from.min(to), from.max(to)].map(|at| self.state(at).event);
        let wanted = self.syscalls.iter().filter(|it| command.syscalls.contains(&it.number));
        if wanted.clone().any(|it| it.is_return && [first, last].contains(&it.state.event)) {
            return None;
        }
        let mut passed: Vec<_> =
            wanted.filter(|it| (first + 1..=last).contains(&it.state.event)).collect();
        if command.backward {
            passed.reverse();
        }
        Some(passed)
    }

    /// Where a command from entry `from` stops, unless the log cannot tell.
    pub fn expect(&self, from: usize, command: &Command) -> Option<usize> {
        let to = self.next_stop(from, command)?;
        let way = &self.entries[from.min(to)..from.max(to)];
        let loading = way.iter().find(|(role, _)| *role == Role::EntersLoader);
        // The loader calls into the C library, where it would meet breakpoints that the log lacks.
        let is_unsure = |(_, state): &(Role, State)| {
            command.step.as_ref() == Some(&state.thread)
                || command.breakpoints.keys().any(|address| self.is_in_c_library(*address))
        };
        (!loading.is_some_and(is_unsure)).then_some(to)
    }

    /// The rest is the executable, and short functions, loaded or generated, that call its `add`.
    fn is_in_c_library(&self, address: u64) -> bool {
        let near = |other: u64, distance| address.abs_diff(other) < distance;
        let is_caller =
            |pair: &[(Role, State)]| pair[1].1.ip == self.addresses.add && near(pair[0].1.ip, 64);
        !near(self.addresses.add, 1 << 20) && !self.entries.windows(2).any(is_caller)
    }

    fn next_stop(&self, from: usize, command: &Command) -> Option<usize> {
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
            // A thread that lost its turn after such an event already stands at its next entry.
            let last = (0..=from).rfind(|at| is_stepped(*at));
            let waits = last.is_some_and(|at| {
                at < from && matches!(entries[at].0, Role::RunsEvent | Role::ResumesAtEvent)
            });
            let stands = (from + 1..entries.len()).find(|at| is_stepped(*at)).filter(|_| waits);
            (from + 1..entries.len()).find(|&at| match entries[at].0 {
                Role::GetsSignal => is_stepped(at) || !command.passes_signals,
                _ if stands == Some(at) => false,
                Role::Resumes | Role::ResumesAtEvent if is_stepped(at) => false,
                _ => {
                    is_stepped(at)
                        || self.is_breakpoint(at, command)
                        || self.is_watched(at - 1, command)
                }
            })
        }
    }
}
