//! Steps every thread forward and logs its states. Then random commands, in both directions and with
//! random breakpoints and watchpoints, must stop where the log says.

use super::connecting::{Client, serve};
use crate::harness::Sandbox;

const COUNTERS: usize = 4;
const COMMANDS: usize = 400;

#[derive(Clone, Debug, PartialEq)]
struct State {
    thread: String,
    signal: Option<String>,
    /// The number of the last event, which orders the states of different threads.
    event: u64,
    ip: u64,
    registers: String,
    counters: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// The thread is about to run an instruction.
    Runs,
    /// The same, on getting its turn back after `Preempted`. A forward step does not end here.
    Resumes,
    /// It is about to run `rdtsc`, which is an event: its turn may end once that is done.
    ReadsClock,
    Preempted,
    GetsSignal,
}

struct Session {
    client: Client,
    counters: u64,
}

fn field<'a>(reply: &'a str, name: &str) -> &'a str {
    let (_, rest) = reply.split_once(name).unwrap_or_else(|| panic!("no {name} in {reply}"));
    rest.split(';').next().unwrap()
}

impl Session {
    fn tell(&mut self, packet: &str) {
        assert_eq!(self.client.ask(packet), "OK", "{packet}");
    }

    /// Sends a command that moves, and gives the state at its stop. `None` is the end of the trace.
    fn go(&mut self, packet: &str) -> Option<State> {
        let reply = self.client.ask(packet);
        let signal = (&reply[..3] != "T05").then(|| reply[..3].to_owned());
        if reply.starts_with("T09") {
            return None;
        }
        let thread = field(&reply, "thread:").to_owned();
        self.tell(&format!("Hg{thread}"));
        let when = self.client.ask("qRRCmd:when:-1");
        let digits = when.as_bytes().chunks(2).filter(|pair| pair[0] == b'3' && pair[1] <= b'9');
        let counter = |index| format!("m{:x},8", self.counters + 8 * index as u64);
        Some(State {
            thread,
            signal,
            event: digits.fold(0, |number, pair| 10 * number + u64::from(pair[1] - b'0')),
            ip: u64::from_str_radix(field(&reply, ";10:"), 16).unwrap().swap_bytes(),
            registers: self.client.ask("g"),
            counters: (0..COUNTERS).map(|index| self.client.ask(&counter(index))).collect(),
        })
    }

    /// One thread's states from here to the end.
    fn step_through(&mut self, thread: &str, first: Option<State>) -> Vec<(Role, State)> {
        let mut states = Vec::from_iter(first);
        while let Some(state) = self.go(&format!("vCont;s:{thread};c")) {
            states.extend((state.thread == thread).then_some(state));
        }
        let mut log = Vec::new();
        for (index, state) in states.iter().enumerate() {
            let code = self.client.ask(&format!("m{:x},2", state.ip));
            let is_event = ["0f05", "0f31"].contains(&&*code);
            match states.get(index + 1) {
                _ if state.signal.is_some() => log.push((Role::GetsSignal, state.clone())),
                Some(next) if !is_event && next.signal.is_none() && next.event > state.event => {
                    log.push((Role::Preempted, state.clone()));
                    log.push((Role::Resumes, State { event: next.event, ..state.clone() }));
                }
                _ if code == "0f31" => log.push((Role::ReadsClock, state.clone())),
                _ => log.push((Role::Runs, state.clone())),
            }
        }
        log
    }
}

/// All threads' states, in the order in which they happened.
struct Log(Vec<(Role, State)>);

#[derive(Debug, Default)]
struct Command {
    backward: bool,
    step: Option<String>,
    breakpoints: Vec<u64>,
    watched: Option<usize>,
}

impl Log {
    fn new(mut entries: Vec<(Role, State)>) -> Self {
        entries.sort_by_key(|(role, state)| (state.event, *role != Role::GetsSignal));
        for index in 1..entries.len() {
            if entries[index].0 == Role::Resumes {
                entries[index].1.counters = entries[index - 1].1.counters.clone();
            }
        }
        Self(entries)
    }

    /// Where a command from entry `from` stops, unless it leaves the log.
    fn expect(&self, from: usize, command: &Command) -> Option<usize> {
        let entries = &self.0;
        let runs =
            |at: usize| matches!(entries[at].0, Role::Runs | Role::Resumes | Role::ReadsClock);
        let is_breakpoint = |at| runs(at) && command.breakpoints.contains(&entries[at].1.ip);
        let is_stepped = |at: usize| command.step.as_ref() == Some(&entries[at].1.thread);
        let stores = |at: usize| {
            let value = |at: usize| command.watched.map(|index| &entries[at].1.counters[index]);
            value(at) != value(at + 1)
        };
        if command.backward {
            // The instruction that faulted was never done, so there is nothing of it to undo.
            let faulted = |at: usize| {
                let own = (at + 1..=from).rfind(|later| is_stepped(*later));
                own.is_some_and(|own| {
                    entries[own].0 == Role::GetsSignal && entries[own].1.ip == entries[at].1.ip
                })
            };
            (0..from).rfind(|&at| match is_stepped(at) {
                true => runs(at) && !faulted(at),
                false => is_breakpoint(at) || stores(at),
            })
        } else {
            // A thread that lost its turn after `rdtsc` already stands at its next entry.
            let last = (0..=from).rfind(|at| is_stepped(*at));
            let waits = last.is_some_and(|at| at < from && entries[at].0 == Role::ReadsClock);
            let stands = (from + 1..entries.len()).find(|at| is_stepped(*at)).filter(|_| waits);
            (from + 1..entries.len()).find(|&at| match entries[at].0 {
                Role::GetsSignal => true,
                _ if stands == Some(at) => false,
                Role::Resumes if is_stepped(at) => false,
                _ => is_stepped(at) || is_breakpoint(at) || stores(at - 1),
            })
        }
    }

    fn random_command(&self, random: &mut fastrand::Rng, from: usize) -> Command {
        let any = |random: &mut fastrand::Rng| &self.0[random.usize(..self.0.len())].1;
        let step = match random.u8(..6) {
            0 | 1 => Some(self.0[from].1.thread.clone()),
            2 => Some(any(random).thread.clone()),
            _ => None,
        };
        let mut breakpoints: Vec<_> = (0..random.u8(..3)).map(|_| any(random).ip).collect();
        breakpoints.dedup();
        let watched = (random.u8(..3) == 0).then(|| random.usize(..COUNTERS));
        Command { backward: random.bool(), step, breakpoints, watched }
    }
}

fn wander(options: &[&str], seed: u64) {
    let sandbox = Sandbox::new();
    sandbox.add_guest("timeline", &["-Wl,-z,now"]);
    let recording = sandbox.record(options, &["./timeline"]).exits_with(139);
    let mut addresses = recording.stdout.split_whitespace();
    let [begin, counters] =
        [(); 2].map(|()| u64::from_str_radix(addresses.next().unwrap(), 16).unwrap());
    let (_server, line) = serve(&sandbox, &[]);
    let mut session = Session { client: Client::connect(&line), counters };

    let to_begin = |session: &mut Session, packet| {
        session.tell(&format!("Z0,{begin:x},1"));
        let state = session.go(packet).unwrap();
        session.tell(&format!("z0,{begin:x},1"));
        state
    };
    let first = to_begin(&mut session, "vCont;c");
    let mut entries = Vec::new();
    for thread in session.client.ask("qfThreadInfo")[1..].split(',') {
        let is_first = thread == first.thread;
        entries.extend(session.step_through(thread, is_first.then(|| first.clone())));
        assert_eq!(to_begin(&mut session, "bc"), first);
    }
    let log = Log::new(entries);
    let count = |wanted| log.0.iter().filter(|(role, _)| *role == wanted).count();
    let (runs, preemptions) = (count(Role::Runs), count(Role::Preempted));
    assert!(runs > 1000 && preemptions > 0, "{runs} instructions, {preemptions} preemptions");
    assert_eq!(count(Role::GetsSignal), 4);

    let (mut random, mut at) = (fastrand::Rng::with_seed(seed), 0);
    for _ in 0..COMMANDS {
        let (command, expected) = loop {
            let command = log.random_command(&mut random, at);
            if let Some(expected) = log.expect(at, &command) {
                break (command, expected);
            }
        };
        let breakpoints = command.breakpoints.iter().map(|address| format!("0,{address:x},1"));
        let watchpoint = command.watched.map(|it| format!("2,{:x},8", counters + 8 * it as u64));
        let traps: Vec<_> = breakpoints.chain(watchpoint).collect();
        traps.iter().for_each(|trap| session.tell(&format!("Z{trap}")));
        let found = match (command.backward, &command.step) {
            (false, None) => session.go("vCont;c"),
            (false, Some(thread)) => session.go(&format!("vCont;s:{thread};c")),
            (true, None) => session.go("bc"),
            (true, Some(thread)) => {
                session.tell(&format!("Hg{thread}"));
                session.go("bs")
            }
        };
        traps.iter().for_each(|trap| session.tell(&format!("z{trap}")));
        let place = log.0.iter().position(|(_, state)| Some(state) == found.as_ref());
        assert!(
            found.as_ref() == Some(&log.0[expected].1),
            "{command:x?} from {at} stopped at {place:?}, not at {expected}:\n{found:x?}\n{:x?}",
            log.0[expected]
        );
        at = expected;
    }
}

#[test]
fn random_commands_stop_where_stepping_said() {
    wander(&[], 1);
}

#[test]
fn random_commands_stop_where_stepping_said_with_no_detours() {
    wander(&["-n"], 2);
}
