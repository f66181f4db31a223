//! The packets that `gdbstub` lacks, or answers in a way that a replay cannot use.

use gdbstub::common::Signal;
use trace_format::{Addr, ThreadId};

use super::link::{Link, MAX_PACKET, append_binary};
use super::stop_replies;
use crate::gdb::breakpoints::Kind;
use crate::gdb::registers::RIP;
use crate::gdb::session::{Client, Session};
use crate::gdb::{conditions, proc_files, signals};

pub const ERROR: &[u8] = b"E01";
const OK: &str = "OK";

/// Those of `gdbstub`'s extensions that `target` implements, then those that the adapter adds.
const FEATURES: &str = "vContSupported+;multiprocess+;ReverseContinue+;ReverseStep+;swbreak+;\
    hwbreak+;qXfer:features:read+;qXfer:exec-file:read+;qXfer:auxv:read+;\
    qXfer:libraries-svr4:read+;QCatchSyscalls+;\
    QStartNoAckMode+;QPassSignals+;exec-events+;ConditionalBreakpoints+;qXfer:threads:read+;\
    qXfer:siginfo:read+";

/// The reply to a packet, or `None` if the packet is one for `gdbstub`.
pub fn answer(session: &mut Session, link: &mut Link, packet: &[u8]) -> Option<Vec<u8>> {
    let packet = &*String::from_utf8_lossy(packet);
    if let Some(reply) = follow_process(session, packet) {
        return Some(reply.into());
    } else if let Some(range) = packet.strip_prefix("qXfer:threads:read::") {
        // gdb reads this list whenever it shows the user a stop.
        link.forget_interrupt();
        session.note_stop_shown();
        return Some(transfer(Some(session.thread_list().into()), range).unwrap_or(ERROR.into()));
    } else if let Some(range) = packet.strip_prefix("qXfer:siginfo:read::") {
        session.announce_call();
        // Delve makes no call unless there is something to read.
        let none = (!session.client.is_gdb).then(|| vec![0; 128]);
        let info = session.signal_info().map(|info| info.0.into()).or(none);
        return Some(transfer(info, range).unwrap_or(ERROR.into()));
    }
    let done = |result: anyhow::Result<()>| result.ok().map(|()| OK.into());
    let reply = match packet.split_once(':').unwrap_or((packet, "")) {
        ("qSupported", offers) => Some(negotiate(session, offers)),
        ("QStartNoAckMode", _) => {
            link.stop_acknowledging();
            Some(OK.into())
        }
        // `gdbstub` would always name the first thread, and `SIGTRAP`.
        ("?", _) => Some(stop_replies::latest(session)),
        ("QPassSignals", list) => {
            let numbers = list.split(';').filter_map(number).map(|number| Signal(number as u8));
            session.catching.passed_signals = Some(signals::mask_of(&numbers.collect::<Vec<_>>()));
            Some(OK.into())
        }
        // `gdbstub` gives the pid in decimal, but lldb and Delve read it as hexadecimal.
        ("qProcessInfo", _) => Some(process_info(session)),
        ("qMemoryRegionInfo", address) => {
            number(address).map(|it| proc_files::memory_region(&session.debugger, Addr(it)))
        }
        ("qSymbol", answer) => Some(look_up_symbols(session, answer)),
        ("qGetTLSAddr", request) => thread_local_address(session, request),
        ("qRRCmd", request) => rr_command(session, request),
        ("qXfer", request) if request.starts_with("siginfo:write:") => {
            done(session.abandon_calls())
        }
        ("QSaveRegisterState", _) => session.save_registers().ok().map(|it| it.to_string()),
        ("QRestoreRegisterState", saved) => {
            saved.parse().ok().and_then(|saved| done(session.restore_registers(saved)))
        }
        _ => match packet.split_at_checked(1)? {
            // `gdbstub` would not pass on which thread is chosen, and a reverse step depends on it.
            ("H", request) => choose_thread(session, request),
            // It would drop the conditions.
            ("Z", request) if request.contains(';') => add_conditional_breakpoint(session, request),
            ("M" | "X", request) if is_allocated(session, request) => return None,
            ("P", request) if !session.accepts_writes() && skips_int3(session, request) => {
                Some(OK.into())
            }
            // Its errors carry no text.
            ("G" | "P" | "M" | "X", _) if !session.accepts_writes() => {
                Some("E.a replay cannot be changed".into())
            }
            ("_", request) => allocate(session, request),
            _ => return None,
        },
    };
    Some(reply.map_or(ERROR.into(), String::into_bytes))
}

/// `gdbstub` knows of only one process. So this makes the one that a packet is about the debugged
/// one, and answers the packet if that process is to go, or has ended.
fn follow_process(session: &mut Session, packet: &str) -> Option<String> {
    if let Some(pid) = packet.strip_prefix("D;").or(packet.strip_prefix("vKill;")) {
        return session.let_go(number(pid)? as i32).then(|| OK.into());
    }
    let resumed = packet.strip_prefix("vCont;").and_then(|actions| actions.split_once(':'));
    if let Some((pid, _)) = resumed.and_then(|(_, threads)| ids(threads.split(';').next()?)) {
        session.address(pid, None);
    }
    // Around a fork gdb sends only these, which need no switch to the other process.
    if packet.starts_with(['H', 'T', 'Z', 'z', 'Q']) || packet.starts_with("qXfer:threads") {
        return None;
    }
    let ended = session.switch_to_addressed().err()?;
    match packet.split_at_checked(1)? {
        ("m", _) => Some("E01".into()),
        (first, _) if first == "b" || resumed.is_some() => {
            session.let_go(ended);
            Some(stop_replies::exit(session, ended))
        }
        _ => None,
    }
}

/// The process and the thread in `pPID.TID`. There is no thread in a name for all of them.
fn ids(name: &str) -> Option<(i32, Option<u64>)> {
    let (pid, tid) = name.strip_prefix('p')?.split_once('.')?;
    Some((number(pid).filter(|pid| *pid != 0)? as i32, number(tid)))
}

/// lldb asks for memory with `MLENGTH,PERMISSIONS`, and gives it back with `mADDRESS`.
fn allocate(session: &mut Session, request: &str) -> Option<String> {
    let Some(request) = request.strip_prefix('M') else { return Some(OK.into()) };
    Some(format!("{:x}", session.allocate(number(request.split(',').next()?)?)?.0))
}

/// To resume from a breakpoint on an `int3` of the program's own, gdb moves `rip` past it. The replay
/// runs the instruction all the same, and stops with its signal where gdb has put `rip`.
fn skips_int3(session: &Session, request: &str) -> bool {
    let Ok(registers) = session.debugger.registers(session.selected) else { return false };
    let mut code = [0];
    session.debugger.read_memory(registers.ip(), &mut code);
    code == [0xcc]
        && request == format!("{RIP:x}={}", hex::encode((registers.ip() + 1).0.to_le_bytes()))
}

fn is_allocated(session: &mut Session, request: &str) -> bool {
    let start = request.split(',').next().and_then(number);
    start.is_some_and(|start| session.allocated(Addr(start)).is_some())
}

/// Parses a number, which the protocol always gives in hexadecimal.
fn number(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

/// Finds the thread behind `TID` or `pPID.TID`.
fn thread_named(session: &Session, name: &str) -> Option<ThreadId> {
    session.thread_with(number(name.rsplit('.').next()?)?)
}

fn negotiate(session: &mut Session, offers: &str) -> String {
    let offered = |feature| offers.split(';').any(|offer| offer == feature);
    let is_gdb = offered("qRelocInsn+");
    session.client = Client {
        is_gdb,
        follows_forks: is_gdb && offered("fork-events+") && offered("vfork-events+"),
        is_multiprocess: offered("multiprocess+"),
        follows_exec: offered("exec-events+"),
    };
    let forks = if session.client.follows_forks { ";fork-events+;vfork-events+" } else { "" };
    format!("PacketSize={MAX_PACKET:x};{FEATURES}{forks}")
}

/// Without this, lldb looks for no libraries.
fn process_info(session: &Session) -> String {
    let (pid, triple) = (session.debugger.pid(), hex::encode("x86_64-pc-linux-gnu"));
    format!("pid:{pid:x};triple:{triple};ostype:linux;endian:little;ptrsize:8;")
}

/// Gives the piece of a document that `OFFSET,LENGTH` asks for.
fn transfer(document: Option<Vec<u8>>, range: &str) -> Option<Vec<u8>> {
    let (document, (offset, length)) = (document?, range.split_once(',')?);
    let rest = document.get(number(offset)? as usize..).unwrap_or_default();
    // Escaping may double the data, and the reply must still fit a packet.
    let piece = &rest[..rest.len().min(number(length)? as usize).min(MAX_PACKET / 2 - 16)];
    let mut reply = vec![if piece.len() < rest.len() { b'm' } else { b'l' }];
    append_binary(&mut reply, piece);
    Some(reply)
}

/// `cTHREAD` chooses the only thread to run, and `gTHREAD` the one to inspect.
fn choose_thread(session: &mut Session, request: &str) -> Option<String> {
    let (purpose, name) = request.split_at_checked(1)?;
    if let Some((pid, tid)) = ids(name) {
        session.address(pid, tid);
    }
    if purpose == "c" {
        let _ = session.switch_to_addressed();
    }
    match (purpose, thread_named(session, name)) {
        ("c", thread) => session.plan.sole_thread = thread,
        _ if session.addresses_another() => {}
        ("g", Some(thread)) => session.select(thread),
        ("g", None) => session.inspect_absent_thread(number(name.rsplit('.').next()?)),
        _ => {}
    }
    Some(OK.into())
}

/// The request is `TYPE,ADDRESS,KIND;CONDITIONS`. gdb tests the conditions again at a stop, so any
/// that cannot be compiled are simply left to it.
fn add_conditional_breakpoint(session: &mut Session, request: &str) -> Option<String> {
    let (place, list) = request.split_once(';')?;
    let (kind, address) = match place.split(',').collect::<Vec<_>>()[..] {
        ["0", address, _] => (Kind::Software, Addr(number(address)?)),
        ["1", address, _] => (Kind::Hardware, Addr(number(address)?)),
        _ => return None,
    };
    let conditions = conditions::parse(address, list).unwrap_or_default();
    let (breakpoints, debugger) = session.breakpoints();
    breakpoints.insert(debugger, address, kind, conditions);
    Some(OK.into())
}

/// gdb offers to look up symbols whenever it has read new ones. It answers each request for one
/// with `VALUE:NAME`, where the value is empty if it does not know the symbol.
fn look_up_symbols(session: &mut Session, answer: &str) -> String {
    let (value, name) = answer.split_once(':').unwrap_or_default();
    let name = hex::decode(name).unwrap_or_default();
    match session.inferior.symbols.learn(&name, number(value).map(Addr)) {
        Some(next) => format!("qSymbol:{}", hex::encode(next)),
        None => OK.into(),
    }
}

/// The request is `THREAD,OFFSET,LINK-MAP`.
fn thread_local_address(session: &mut Session, request: &str) -> Option<String> {
    let fields: Vec<_> = request.split(',').collect();
    let [thread, offset, link_map] = fields[..] else { return None };
    let thread = thread_named(session, thread)?;
    let block = session.thread_local_block(thread, Addr(number(link_map)?))?;
    Some(format!("{:016x}", (block + number(offset)?).0))
}

/// The request is `NAME:TID[:ARGUMENT]…`, with the arguments and the reply in hexadecimal. Older
/// tools put the name in hexadecimal too, and give no thread.
fn rr_command(session: &mut Session, request: &str) -> Option<String> {
    let mut fields = request.split(':');
    let name = fields.next()?;
    let (mut line, threads) = hex::decode(name).map_or((name.into(), 1), |name| (name, 0));
    for argument in fields.skip(threads) {
        line.push(b' ');
        line.extend(hex::decode(argument).ok()?);
    }
    Some(hex::encode(session.command(&String::from_utf8_lossy(&line))))
}
