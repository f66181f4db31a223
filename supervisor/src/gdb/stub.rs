//! Feeds whole packets to `gdbstub`, in memory, and collects its replies.

use std::convert::Infallible;
use std::mem;

use anyhow::{Result, anyhow, bail};
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine as State;
use gdbstub::stub::{GdbStub, MultiThreadStopReason};

use super::link::{MAX_PACKET, frame, split};
use super::target::Inferior;

type Machine = State<'static, Inferior, Output>;

#[derive(Default)]
pub struct Output(Vec<u8>);

impl Connection for Output {
    type Error = Infallible;

    fn write(&mut self, byte: u8) -> Result<(), Infallible> {
        self.0.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

pub enum Answer {
    Reply(Vec<u8>),
    /// The packet asked for motion, which is now in the inferior's plan.
    Run,
}

/// An error consumes `gdbstub`'s state. It then starts afresh, so one bad packet ends no session.
#[derive(Default)]
pub struct Stub(Option<Machine>);

impl Stub {
    pub fn ask(&mut self, inferior: &mut Inferior, packet: &[u8]) -> Result<Answer> {
        let machine = self.0.take().map_or_else(|| start(inferior), Ok)?;
        let (mut machine, is_running) = match feed(machine, inferior, packet)? {
            State::Running(running) => {
                let stop = MultiThreadStopReason::DoneStep;
                (running.report_stop(inferior, stop).map_err(|error| anyhow!("{error}"))?, true)
            }
            State::Disconnected(disconnected) => {
                inferior.is_alive = false;
                (disconnected.return_to_idle(), false)
            }
            machine => (machine, false),
        };
        let output = take_output(&mut machine);
        self.0 = Some(machine);
        let body = split(split(&output, b'$').1, b'#').0;
        Ok(if is_running { Answer::Run } else { Answer::Reply(body.to_vec()) })
    }
}

fn start(inferior: &mut Inferior) -> Result<Machine> {
    let stub = GdbStub::builder(Output::default()).packet_buffer_size(MAX_PACKET).build()?;
    let machine = stub.run_state_machine(inferior).map_err(|error| anyhow!("{error}"))?;
    let sign = if inferior.multiprocess { '+' } else { '-' };
    let mut machine = feed(machine, inferior, format!("qSupported:multiprocess{sign}").as_bytes())?;
    take_output(&mut machine);
    Ok(machine)
}

fn feed(machine: Machine, inferior: &mut Inferior, packet: &[u8]) -> Result<Machine> {
    frame(packet).into_iter().try_fold(machine, |machine, byte| {
        let State::Idle(idle) = machine else { bail!("a packet ended early") };
        idle.incoming_data(inferior, byte).map_err(|error| anyhow!("{error}"))
    })
}

fn take_output(machine: &mut Machine) -> Vec<u8> {
    match machine {
        State::Idle(idle) => mem::take(&mut idle.borrow_conn().0),
        _ => Vec::new(),
    }
}
