//! The commands, their messages and their exit statuses.

mod doctor;
#[cfg(feature = "replay")]
mod dump;
#[cfg_attr(not(feature = "replay"), path = "recorder_only.rs")]
mod examining;
#[cfg(feature = "replay")]
mod explain;
#[cfg(feature = "replay")]
mod grep;
mod home;
mod hunt;
mod info;
mod ls;
#[cfg(feature = "replay")]
mod manuals;
mod output;
mod pack;
#[cfg(feature = "replay")]
mod ps;
mod record;
#[cfg(feature = "replay")]
mod replay;
mod rm;
mod rr;
mod text;
#[cfg(feature = "replay")]
mod time;
#[cfg(feature = "replay")]
mod timeline;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use rustix::fs::{Mode, OFlags};

use crate::trace::{Damaged, NotATrace, Trace};

const FAILURE: u8 = 1;
const USAGE: u8 = 2;
// These two are from `sysexits.h`.
const DAMAGED_TRACE: u8 = 65;
const NO_TRACE: u8 = 66;

/// Record a program once, then replay it exactly, forwards and backwards, under gdb.
#[derive(Parser)]
#[command(name = "backspin", version = examining::VERSION)]
enum Command {
    /// Record a program from its start, or one that is running already
    Record(Box<record::Arguments>),
    #[command(flatten)]
    Examining(examining::Command),
    /// Write a trace as one file, which every command accepts
    Pack(pack::Arguments),
    /// List the traces in the trace home
    Ls(ls::Arguments),
    /// Delete traces
    Rm(rm::Arguments),
    /// Describe a trace, in JSON
    Traceinfo(TraceArgument),
    /// Say whether this host can record and what it lacks, or whether a process can be attached to
    Doctor(doctor::Arguments),
}

#[derive(clap::Args)]
struct TraceArgument {
    /// A trace's directory or packed file, or its name in the trace home [default: the latest]
    trace: Option<PathBuf>,
}

impl TraceArgument {
    fn open(&self) -> Result<Trace> {
        Trace::open(&home::find_trace(self.trace.as_deref())?)
    }
}

/// Returns the exit status.
pub fn run(arguments: Vec<OsString>) -> u8 {
    occupy_closed_streams();
    let matches = rr::adapt(Command::command()).try_get_matches_from(&arguments);
    let command = match matches.and_then(|matches| Command::from_arg_matches(&matches)) {
        Ok(command) => command,
        Err(message) => {
            let _ = message.print();
            return match arguments.get(1) {
                _ if !message.use_stderr() => 0,
                Some(command) if command == "record" => record::OWN_FAILURE,
                _ => USAGE,
            };
        }
    };
    let outcome = match command {
        Command::Record(arguments) => return conclude(arguments.run(), record::failure_status),
        Command::Examining(command) => return command.run(),
        Command::Pack(arguments) => arguments.run(),
        Command::Ls(arguments) => arguments.run(),
        Command::Rm(arguments) => arguments.run(),
        Command::Traceinfo(trace) => trace.open().and_then(|trace| info::run(&trace)),
        Command::Doctor(arguments) => arguments.run(),
    };
    conclude(outcome, failure_status)
}

fn print(text: &str) -> Result<u8> {
    io::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

fn conclude(outcome: Result<u8>, failure_status: fn(&anyhow::Error) -> u8) -> u8 {
    outcome.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        failure_status(&error)
    })
}

fn failure_status(error: &anyhow::Error) -> u8 {
    if error.is::<Damaged>() {
        DAMAGED_TRACE
    } else if error.is::<NotATrace>() || error.is::<home::NoLatestTrace>() {
        NO_TRACE
    } else {
        FAILURE
    }
}

fn complain(message: impl Display) {
    let _ = writeln!(io::stderr(), "backspin: {message}");
}

/// Keeps Backspin's own files off descriptors 0 to 2, where a message could land in them. The
/// stand-ins can be neither read nor written, and a program that Backspin starts finds them closed.
fn occupy_closed_streams() {
    while let Ok(stand_in) = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        && stand_in.as_raw_fd() <= 2
    {
        let _ = stand_in.into_raw_fd();
    }
}
