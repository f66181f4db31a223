//! The adapter between a client's connection and `gdbstub`.
//!
//! It tells where each packet ends. The few that `gdbstub` cannot take are answered in [`packets`].
//! Every other packet goes to `gdbstub` as it arrived, and the reply goes out as `gdbstub` wrote it.

mod link;
mod packets;
mod stop_replies;

use std::convert::Infallible;
use std::mem;
use std::net::TcpStream;

use anyhow::{Context, Result, anyhow, bail};
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::{GdbStubStateMachine as State, GdbStubStateMachineInner, state};
use gdbstub::stub::{GdbStub, MultiThreadStopReason};

use self::link::{Link, MAX_PACKET};
use self::stop_replies::Wording;
use super::session::Session;

type Stub<'a> = State<'a, Session, Replies>;
type RunningStub<'a> = GdbStubStateMachineInner<'a, state::Running, Session, Replies>;

/// Collects what `gdbstub` sends, which it writes one byte at a time.
#[derive(Default)]
struct Replies(Vec<u8>);

impl Connection for Replies {
    type Error = Infallible;

    fn write(&mut self, byte: u8) -> Result<(), Infallible> {
        self.0.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

/// Serves a client until it goes. If the replay failed meanwhile, that is the result.
pub fn serve(session: &mut Session, stream: TcpStream) -> Result<()> {
    // `gdbstub` searches its buffer beyond each packet for another `#`, so let it find one at once.
    let (mut link, mut buffer) = (Link::new(stream)?, vec![b'#'; MAX_PACKET]);
    loop {
        let stub = start_stub(session, &mut buffer)?;
        if !exchange(stub, session, &mut link).context("lost the debugger's connection")? {
            return session.take_failure();
        }
    }
}

/// Answers packets until the client goes, or until `gdbstub` has to start again, which it returns
/// true for. A bad packet consumes `gdbstub`'s state, and a negotiation changes its settings.
fn exchange(mut stub: Stub, session: &mut Session, link: &mut Link) -> Result<bool> {
    while let Some(packet) = link.receive()?.filter(|packet| packet.body() != b"k") {
        if let Some(reply) = packets::answer(session, link, packet.body()) {
            link.send(&reply)?;
            if packet.body().starts_with(b"qSupported") {
                return Ok(true);
            }
            continue;
        }
        stub = match feed(stub, session, packet.bytes()) {
            Ok(State::Running(running)) => {
                // `gdbstub` takes a plain `c` to resume only the thread that stopped last.
                session.plan.request.is_locked &= packet.body() != b"c";
                run(running, session, link)?
            }
            Ok(State::Disconnected(disconnected)) => {
                session.is_alive = false;
                disconnected.return_to_idle()
            }
            Ok(stub) => stub,
            Err(_) => {
                link.send(packets::ERROR)?;
                return Ok(true);
            }
        };
        link.send_framed(take_replies(&mut stub))?;
    }
    Ok(false)
}

/// Carries out the request to run that `gdbstub` has just passed on, and reports the stop.
fn run<'a>(running: RunningStub<'a>, session: &mut Session, link: &mut Link) -> Result<Stub<'a>> {
    // Other clients show the user every stop, so a Ctrl-C that crossed one has had its effect.
    if !session.client.is_gdb {
        link.forget_interrupt();
    }
    let report = session.run(&mut || link.interrupted());
    if report.is_interruption() {
        link.forget_interrupt();
    }
    for line in mem::take(&mut session.console) {
        link.send(format!("O{}", hex::encode(line + "\n")).as_bytes())?;
    }
    let registers = stop_replies::expedited(session, report.thread());
    let mut registers = registers.iter().map(|(number, value)| (*number, &value[..]));
    let (reason, own) = match stop_replies::word(session, report) {
        Wording::ByStub(reason) => (reason, None),
        Wording::Own(reply) => (MultiThreadStopReason::DoneStep, Some(reply)),
    };
    let stub = running.report_stop_with_regs(session, reason, &mut registers);
    let mut stub = stub.map_err(|error| anyhow!("{error}"))?;
    if let Some(reply) = own {
        take_replies(&mut stub);
        link.send(reply.as_bytes())?;
    }
    Ok(stub)
}

fn start_stub<'a>(session: &mut Session, buffer: &'a mut [u8]) -> Result<Stub<'a>> {
    let stub = GdbStub::builder(Replies::default()).with_packet_buffer(buffer).build()?;
    let mut stub = stub.run_state_machine(session).map_err(|error| anyhow!("{error}"))?;
    // Packets are the only way to set it up. Acknowledgements are the link's business.
    stub = feed(stub, session, b"$QStartNoAckMode#b0")?;
    if session.client.is_multiprocess {
        stub = feed(stub, session, b"$qSupported:multiprocess+#c6")?;
    }
    take_replies(&mut stub);
    Ok(stub)
}

fn feed<'a>(stub: Stub<'a>, session: &mut Session, packet: &[u8]) -> Result<Stub<'a>> {
    packet.iter().try_fold(stub, |stub, byte| {
        let State::Idle(idle) = stub else { bail!("a packet ended early") };
        idle.incoming_data(session, *byte).map_err(|error| anyhow!("{error}"))
    })
}

fn take_replies(stub: &mut Stub) -> Vec<u8> {
    match stub {
        State::Idle(idle) => mem::take(&mut idle.borrow_conn().0),
        _ => Vec::new(),
    }
}
