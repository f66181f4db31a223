//! Steps every thread forward and logs its states. Then random commands, in both directions and with
//! random breakpoints, conditions, watchpoints, syscalls to catch and signals to pass, must stop
//! where the log says. The guest loads libraries at one address in turn, and rewrites generated code.

mod commands;
mod log;

use self::commands::Command;
use self::log::{Caught, Log, Role, State};
use super::connecting::{Client, serve};
use crate::harness::Sandbox;

const COMMANDS: usize = 400;
const RIP: usize = 16;
const WATCHED_BYTES: u64 = 368;
/// gdb's numbers for `SIGSEGV`, `SIGUSR1` and `SIGUSR2`.
const SIGNALS: &str = "b;1e;1f";
const SIGUSR2_STOP: &str = "T1f";

/// Of the guest's symbols.
#[derive(Clone, Copy)]
struct Addresses {
    watched: u64,
    load: u64,
    store: u64,
    add: u64,
    fill: u64,
    enter_loader: u64,
    leave_loader: u64,
}

struct Session {
    client: Client,
    addresses: Addresses,
    latest_stop: String,
    /// The event and the address of each instruction that the recorder trapped in a spinning loop.
    trapped: Vec<(u64, u64)>,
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
        self.latest_stop.clone_from(&reply);
        Some(State {
            thread,
            signal,
            event: digits.fold(0, |number, pair| 10 * number + u64::from(pair[1] - b'0')),
            ip: u64::from_str_radix(field(&reply, ";10:"), 16).unwrap().swap_bytes(),
            registers: self.client.ask("g"),
            watched: self.client.ask(&format!("m{:x},{WATCHED_BYTES:x}", self.addresses.watched)),
        })
    }

    fn go_to(&mut self, address: u64, packet: &str) -> State {
        self.tell(&format!("Z0,{address:x},1"));
        let state = self.go(packet).unwrap();
        self.tell(&format!("z0,{address:x},1"));
        state
    }

    /// The state at a stop for a syscall, if the latest stop was one.
    fn caught(&self, state: &Option<State>) -> Option<Caught> {
        let (_, rest) = self.latest_stop.split_once("syscall_")?;
        let number = u64::from_str_radix(field(rest, ":"), 16).unwrap();
        Some(Caught { number, is_return: rest.starts_with("return"), state: state.clone()? })
    }

    /// Every stop for a syscall from here to the end.
    fn catch_all(&mut self) -> Vec<Caught> {
        self.tell("QCatchSyscalls:1");
        let mut all = Vec::new();
        while let state @ Some(_) = self.go("vCont;c") {
            all.extend(self.caught(&state));
        }
        self.tell("QCatchSyscalls:0");
        all
    }

    /// The address and registers of a thread whose step has passed a trap, and has then been cut short
    /// by another thread's signal. No stop shows them.
    fn standing_after_trap(&mut self, last: &State) -> Option<(u64, String)> {
        self.trapped.iter().find(|(_, ip)| *ip == last.ip)?;
        (self.client.ask(&format!("Hg{}", last.thread)) == "OK").then_some(())?;
        let registers = self.client.ask("g");
        let ip =
            u64::from_str_radix(registers.get(16 * RIP..16 * (RIP + 1))?, 16).ok()?.swap_bytes();
        (ip != last.ip).then_some((ip, registers))
    }

    /// One thread's states from here to the end.
    fn step_through(&mut self, thread: &str, first: Option<State>) -> Vec<(Role, State)> {
        let mut states = Vec::from_iter(first);
        let mut standing = None;
        while let Some(state) = self.go(&format!("vCont;s:{thread};c")) {
            let enters_loader = state.ip == self.addresses.enter_loader;
            if state.thread != thread {
                standing = states.last().and_then(|last| self.standing_after_trap(last));
            } else {
                let resumed =
                    |(ip, registers)| State { ip, registers, signal: None, ..state.clone() };
                states.extend(standing.take().map(resumed));
                states.push(state);
            }
            if enters_loader {
                states.push(self.go_to(self.addresses.leave_loader, "vCont;c"));
            }
        }
        let mut log = Vec::new();
        for (index, state) in states.iter().enumerate() {
            let code = self.client.ask(&format!("m{:x},2", state.ip));
            let is_event = ["0f05", "0f31"].contains(&&*code);
            let trap = states.get(index + 1).and_then(|next| {
                let is_here = |(event, ip): &&_| {
                    *ip == state.ip && (state.event + 1..=next.event).contains(event)
                };
                self.trapped.iter().find(is_here).map(|(event, _)| *event)
            });
            match states.get(index + 1) {
                _ if state.signal.is_some() => log.push((Role::GetsSignal, state.clone())),
                _ if state.ip == self.addresses.enter_loader => {
                    log.push((Role::EntersLoader, state.clone()));
                }
                _ if trap == Some(state.event + 1) => log.push((Role::RunsEvent, state.clone())),
                _ if let Some(event) = trap => {
                    log.push((Role::Preempted, state.clone()));
                    log.push((Role::ResumesAtEvent, State { event: event - 1, ..state.clone() }));
                }
                Some(next) if !is_event && next.signal.as_deref() == Some(SIGUSR2_STOP) => {
                    log.push((Role::Preempted, state.clone()));
                }
                Some(next) if !is_event && next.signal.is_none() && next.event > state.event => {
                    log.push((Role::Preempted, state.clone()));
                    log.push((Role::Resumes, State { event: next.event, ..state.clone() }));
                }
                _ if code == "0f05" => log.push((Role::MakesSyscall, state.clone())),
                _ if code == "0f31" => log.push((Role::RunsEvent, state.clone())),
                _ => log.push((Role::Runs, state.clone())),
            }
        }
        log
    }
}

/// Carries out a command from the entry `at`, if the log can tell what it must do. Gives the entry at
/// which it ends, and how many stops for syscalls it has made.
fn check(session: &mut Session, log: &Log, at: usize, command: &Command) -> Option<(usize, usize)> {
    let expected = log.expect(at, command)?;
    let syscalls = log.syscalls_between(at, expected, command)?;
    let traps = command.traps(log.addresses);
    traps.iter().for_each(|(trap, conditions)| session.tell(&format!("Z{trap}{conditions}")));
    session.tell(&format!("QPassSignals:{}", if command.passes_signals { SIGNALS } else { "" }));
    session.tell(&command.catch_packet());
    for syscall in &syscalls {
        let state = session.go(if command.backward { "bc" } else { "vCont;c" });
        assert_eq!(session.caught(&state).as_ref(), Some(*syscall), "{command:x?} from {at}");
    }
    let found = match (command.backward, &command.step) {
        (false, None) => session.go("vCont;c"),
        (false, Some(thread)) => session.go(&format!("vCont;s:{thread};c")),
        (true, None) => session.go("bc"),
        (true, Some(thread)) => {
            session.tell(&format!("Hg{thread}"));
            session.go("bs")
        }
    };
    traps.iter().for_each(|(trap, _)| session.tell(&format!("z{trap}")));
    let place = log.entries.iter().position(|(_, state)| Some(state) == found.as_ref());
    assert!(
        found.as_ref() == Some(log.state(expected)),
        "{command:x?} from {at} gave {} at {place:?}, not at {expected}:\n{}",
        session.latest_stop,
        [at, expected].into_iter().chain(place).map(|at| log.excerpt(at)).collect::<String>()
    );
    let is_watched = log.is_watched(expected - usize::from(!command.backward), command);
    let stop = &session.latest_stop;
    assert_eq!(stop.contains("watch:"), is_watched, "{command:x?} from {at} gave {stop}");
    Some((expected, syscalls.len()))
}

fn wander(options: &[&str], seed: u64) {
    let sandbox = Sandbox::new();
    for library in [1, 2] {
        sandbox.add_guest("timeline", &["-shared", "-fPIC", &format!("-DLIBRARY={library}")]);
        sandbox.shell(&format!("mv timeline {library}.so"));
    }
    sandbox.add_guest("timeline", &["-Wl,-z,now"]);
    let recording = sandbox.record(options, &["./timeline"]).exits_with(139);
    let mut words = recording.stdout.split_whitespace();
    let [begin, watched, load, store, add, fill, enter_loader, leave_loader] =
        [(); 8].map(|()| u64::from_str_radix(&words.next().unwrap()[2..], 16).unwrap());
    let (_server, line) = serve(&sandbox, &[]);
    let addresses = Addresses { watched, load, store, add, fill, enter_loader, leave_loader };
    let dump = sandbox.shell("backspin dump").stdout;
    let trapped = dump.lines().filter_map(|line| {
        let (before, address) = line.split_once("spin at 0x")?;
        Some((
            before.split_whitespace().next()?.parse().ok()?,
            u64::from_str_radix(address, 16).ok()?,
        ))
    });
    let trapped = trapped.collect();
    let mut session =
        Session { client: Client::connect(&line), addresses, latest_stop: String::new(), trapped };

    let first = session.go_to(begin, "vCont;c");
    let mut entries = Vec::new();
    for thread in session.client.ask("qfThreadInfo")[1..].split(',') {
        let is_first = thread == first.thread;
        entries.extend(session.step_through(thread, is_first.then(|| first.clone())));
        assert_eq!(session.go_to(begin, "bc"), first);
    }
    let syscalls = session.catch_all();
    assert_eq!(session.go_to(begin, "bc"), first);
    let log = Log::new(entries, syscalls, addresses);
    log.check_syscalls();
    let count = |wanted| log.entries.iter().filter(|(role, _)| *role == wanted).count();
    let (runs, preemptions) = (count(Role::Runs), count(Role::Preempted));
    assert!(runs > 1000 && preemptions > 0, "{runs} instructions, {preemptions} preemptions");
    assert_eq!(count(Role::GetsSignal), 5);

    let (mut random, mut at, mut caught) = (fastrand::Rng::with_seed(seed), 0, 0);
    // Chance seldom comes upon a step that a passed signal interrupts once it is done.
    if let Some(trap) = log.trap_before_signal_to_another() {
        let State { thread, ip, .. } = log.state(trap).clone();
        let passing = || Command { passes_signals: true, ..Command::default() };
        let approach = Command { breakpoints: [(ip, Vec::new())].into(), ..passing() };
        while at < trap {
            at = check(&mut session, &log, at, &approach).unwrap().0;
        }
        let step = Command { step: Some(thread), ..passing() };
        at = check(&mut session, &log, at, &step).map_or(at, |(end, _)| end);
    }
    let mut checked = 0;
    while checked < COMMANDS {
        let command = Command::random(&mut random, &log, at);
        if let Some((end, syscalls)) = check(&mut session, &log, at, &command) {
            (at, caught, checked) = (end, caught + syscalls, checked + 1);
        }
    }
    assert!(caught > 0);
}

#[test]
fn random_commands_stop_where_stepping_said() {
    wander(&[], 1);
}

#[test]
fn random_commands_stop_where_stepping_said_with_no_detours() {
    wander(&["-n"], 2);
}

#[test]
#[ignore = "it takes minutes"]
fn random_commands_from_many_seeds() {
    for seed in std::iter::repeat_with(|| fastrand::u64(..)).take(40) {
        println!("seed {seed}");
        wander(if seed % 4 == 0 { &["-n"] } else { &[] }, seed);
    }
}
