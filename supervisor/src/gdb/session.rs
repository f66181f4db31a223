//! One debugger's session. Packets that `gdbstub` lacks are answered here; the rest go on to it.

use std::net::TcpStream;

use anyhow::{Context, Result};
use gdbstub::common::Signal;
use trace_format::{Addr, ThreadId};

use super::link::{Link, MAX_PACKET, escape_into, hex, number, split, unhex};
use super::loader::Loader;
use super::running::Report;
use super::stub::{Answer, Stub};
use super::target::Inferior;
use super::{commands, documents, stops};
use crate::debugger::{Stop, StopReason};
use crate::replay::Divergence;
use crate::trace::Damaged;

const ERROR: &[u8] = b"E01";
const READ_ONLY: &[u8] = b"E.a replay cannot be changed";
/// The most data that fits a reply once it is encoded.
const MAX_DATA: u64 = MAX_PACKET as u64 / 2 - 16;
/// The symbol that [`Loader::library_tls`] needs.
const TLS_MODULE_FIELD: &[u8] = b"_thread_db_link_map_l_tls_modid";

struct Session<'a> {
    link: Link,
    stub: Stub,
    inferior: &'a mut Inferior,
    follows_exec: bool,
    tls_module_field: Option<Addr>,
    /// The first damage or divergence that the replay met.
    failure: Option<anyhow::Error>,
}

/// Serves until the debugger goes. A replay that failed meanwhile is an error then.
pub fn run(inferior: &mut Inferior, stream: TcpStream) -> Result<()> {
    let mut session = Session {
        link: Link::new(stream)?,
        stub: Stub::default(),
        inferior,
        follows_exec: false,
        tls_module_field: None,
        failure: None,
    };
    while let Some(packet) = session.link.receive().context("lost the debugger's connection")?
        && packet != b"k"
    {
        let reply = session.answer(&packet).unwrap_or_else(|| ERROR.into());
        session.link.send(&reply).context("lost the debugger's connection")?;
    }
    session.failure.map_or(Ok(()), Err)
}

impl Session<'_> {
    /// `None` is for a request that is malformed or cannot be met.
    fn answer(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        match split(packet, b':') {
            (b"?", _) => Some(self.status()),
            (b"qSupported", offers) => self.negotiate(packet, offers),
            (b"QStartNoAckMode", _) => {
                self.link.stop_acknowledging();
                Some(b"OK".into())
            }
            (b"QPassSignals", list) => {
                let numbers = list.split(|byte| *byte == b';').filter_map(number);
                self.inferior.passed_signals = numbers.map(|it| Signal(it as u8)).collect();
                Some(b"OK".into())
            }
            (b"qXfer", request) => self.transfer(request),
            // Without this, lldb looks for no libraries.
            (b"qProcessInfo", _) => {
                let (pid, triple) = (self.inferior.debugger.pid(), hex(b"x86_64-pc-linux-gnu"));
                Some(
                    format!("pid:{pid:x};triple:{triple};ostype:linux;endian:little;ptrsize:8;")
                        .into(),
                )
            }
            (b"qMemoryRegionInfo", address) => Some(
                documents::memory_region(&mut self.inferior.debugger, Addr(number(address)?))
                    .into(),
            ),
            (b"qSymbol", answer) => Some(self.look_up_symbols(answer)),
            (b"qGetTLSAddr", request) => self.thread_local_address(request),
            (b"qRRCmd", request) => self.rr_command(request),
            _ => self.answer_by_prefix(packet),
        }
    }

    fn answer_by_prefix(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        match packet {
            [b'P', request @ ..] if self.inferior.accepts_writes() => {
                return self.inferior.write_register(request).map(|()| b"OK".into());
            }
            [b'M', request @ ..] if self.inferior.accepts_writes() => {
                return self.inferior.write_memory(request).map(|()| b"OK".into());
            }
            [b'G' | b'P' | b'M', ..] => return Some(READ_ONLY.into()),
            // A debugger then uses `M`.
            [b'X', ..] => return Some(Vec::new()),
            [b'p', register @ ..] => {
                let values = self.inferior.register_values(self.inferior.selected).ok()?;
                return Some(hex(values.get(number(register)? as usize)?).into());
            }
            [b'm', range @ ..] => {
                // `gdbstub` would build a reply of any length, and in its packet buffer, all of
                // which it then searches for a `#` at every packet.
                let (start, length) = split(range, b',');
                let mut bytes = vec![0; number(length)?.min(MAX_DATA) as usize];
                let count = self.inferior.debugger.read_memory(Addr(number(start)?), &mut bytes);
                return (count > 0).then(|| hex(&bytes[..count]).into());
            }
            [b'Z', b'0' | b'1', ..] if packet.contains(&b';') => {
                return self
                    .inferior
                    .add_conditional_breakpoint(&packet[1..])
                    .map(|()| b"OK".into());
            }
            [b'H', b'c', thread @ ..] => {
                self.inferior.plan.sole_thread = self.thread_named(thread);
                return Some(b"OK".into());
            }
            [b'H', b'g', thread @ ..] | [b'T', thread @ ..] => self.select(thread),
            _ if packet.starts_with(b"qRcmd,") => return self.monitor(split(packet, b',').1),
            _ => {}
        }
        self.forward(packet)
    }

    fn forward(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        match self.stub.ask(self.inferior, packet).ok()? {
            Answer::Reply(reply) => Some(reply),
            Answer::Run => Some(self.run()),
        }
    }

    fn negotiate(&mut self, packet: &[u8], offers: &[u8]) -> Option<Vec<u8>> {
        let offered = |feature: &[u8]| offers.split(|byte| *byte == b';').any(|it| it == feature);
        self.inferior.multiprocess = offered(b"multiprocess+");
        self.inferior.files.client_is_gdb = offered(b"qRelocInsn+");
        self.follows_exec = offered(b"exec-events+");
        let mut reply = self.forward(packet)?;
        reply.extend(b";QPassSignals+;exec-events+;ConditionalBreakpoints+");
        for object in documents::OBJECTS {
            reply.extend(format!(";qXfer:{object}:read+").bytes());
        }
        Some(reply)
    }

    fn status(&mut self) -> Vec<u8> {
        if !self.inferior.is_alive {
            return b"W00".into();
        }
        stops::reply(self.inferior, Report::Stop(self.inferior.stop)).into()
    }

    fn run(&mut self) -> Vec<u8> {
        self.inferior.finish_jump(&mut || self.link.interrupted());
        if let Some(error) = self.inferior.plan.complaint.take() {
            self.say(&format!("backspin: {error:#}"));
            if error.is::<Divergence>() || error.is::<Damaged>() {
                self.failure.get_or_insert(error);
            }
        }
        let outcome = self.inferior.run_to_stop(&mut || self.link.interrupted());
        let report = outcome.unwrap_or_else(|error| {
            self.say(&format!("backspin: {error:#}"));
            self.failure.get_or_insert(error);
            let thread = self.inferior.expected_thread();
            Report::Halt(thread.unwrap_or_else(|| self.inferior.debugger.threads()[0].id))
        });
        let report = match report {
            Report::Stop(stop) if stop.reason == StopReason::Exec && !self.follows_exec => {
                Report::Halt(stop.thread)
            }
            _ => report,
        };
        if self.inferior.files.client_is_gdb
            && let Some(remark) = stops::remark(self.inferior, report)
        {
            self.say(&remark);
        }
        let thread = report.thread();
        self.inferior.stop = match report {
            _ if self.inferior.debugger.is_in_copy() => self.inferior.stop,
            Report::Stop(stop) => stop,
            _ => Stop { thread, reason: StopReason::Step },
        };
        // A stop selects its thread, and `gdbstub` has not seen this one.
        let name = self.inferior.thread_name(self.inferior.tid_of(thread).unwrap_or_default());
        self.answer(format!("Hg{name}").as_bytes());
        stops::reply(self.inferior, report).into()
    }

    /// Prints a line on the debugger's console, while it waits for a stop or a command's end.
    fn say(&mut self, line: &str) {
        // The reply that follows will fail as well.
        let _ = self.link.send(format!("O{}", hex(format!("{line}\n").as_bytes())).as_bytes());
    }

    fn thread_named(&self, name: &[u8]) -> Option<ThreadId> {
        self.inferior.thread_with(number(name.rsplit(|byte| *byte == b'.').next()?)?)
    }

    fn select(&mut self, name: &[u8]) {
        self.inferior.selected = self.thread_named(name).unwrap_or(self.inferior.selected);
    }

    /// `OBJECT:read:ANNEX:OFFSET,LENGTH`
    fn transfer(&mut self, request: &[u8]) -> Option<Vec<u8>> {
        let fields: Vec<_> = request.split(|byte| *byte == b':').collect();
        let [object, b"read", annex, range] = fields[..] else { return Some(Vec::new()) };
        if !documents::OBJECTS.iter().any(|known| known.as_bytes() == object) {
            return Some(Vec::new());
        }
        self.inferior.expects_call |= object == b"siginfo";
        let (offset, length) = split(range, b',');
        let document = documents::read(self.inferior, object, annex)?;
        let rest = document.get(number(offset)? as usize..).unwrap_or_default();
        let piece = &rest[..rest.len().min(number(length)?.min(MAX_DATA) as usize)];
        let mut reply = vec![if piece.len() < rest.len() { b'm' } else { b'l' }];
        escape_into(&mut reply, piece);
        Some(reply)
    }

    /// gdb offers to look up symbols whenever it has read new ones, then sends `VALUE:NAME`.
    fn look_up_symbols(&mut self, answer: &[u8]) -> Vec<u8> {
        let (value, name) = split(answer, b':');
        if name.is_empty() {
            return format!("qSymbol:{}", hex(TLS_MODULE_FIELD)).into();
        }
        self.tls_module_field = number(value).map(Addr);
        b"OK".into()
    }

    /// `THREAD,OFFSET,LINK-MAP`
    fn thread_local_address(&mut self, request: &[u8]) -> Option<Vec<u8>> {
        let fields: Vec<_> = request.split(|byte| *byte == b',').collect();
        let [thread, offset, link_map] = fields[..] else { return None };
        let (thread, link_map) = (self.thread_named(thread)?, Addr(number(link_map)?));
        let pointer = Addr(self.inferior.debugger.registers(thread).ok()?.fs_base);
        let mut loader = Loader(&mut self.inferior.debugger);
        let block = match loader.link_maps().first() {
            _ if pointer.is_null() => None,
            Some(executable) if executable.link_map != link_map => {
                loader.library_tls(pointer, link_map, self.tls_module_field?)
            }
            _ => loader.executable_tls(pointer),
        };
        Some(format!("{:016x}", (block? + number(offset)?).0).into())
    }

    fn monitor(&mut self, line: &[u8]) -> Option<Vec<u8>> {
        let line = String::from_utf8(unhex(line)?).ok()?;
        if line == "end-calls" {
            return self.inferior.end_calls().ok().map(|()| b"OK".into());
        }
        let text = commands::run(self.inferior, &line);
        self.say(&text);
        Some(b"OK".into())
    }

    /// `NAME:TID[:ARGUMENT]…`, with the arguments and the reply in hexadecimal. Older tools put
    /// the name in hexadecimal too, and give no thread.
    fn rr_command(&mut self, request: &[u8]) -> Option<Vec<u8>> {
        let mut fields = request.split(|byte| *byte == b':');
        let name = fields.next()?;
        let (mut line, threads) = unhex(name).map_or((name.to_vec(), 1), |name| (name, 0));
        for argument in fields.skip(threads) {
            line.push(b' ');
            line.extend(unhex(argument)?);
        }
        let text = commands::run(self.inferior, &String::from_utf8_lossy(&line));
        Some(hex(format!("{text}\n").as_bytes()).into())
    }
}
