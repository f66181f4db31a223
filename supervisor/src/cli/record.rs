//! `backspin record`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Result, bail};

use super::complain;
use super::home::{self, NewTrace};
use super::hunt::Hunt;
use crate::record::{self, CannotStart};
use crate::sys;

/// As for `env` and `timeout`: the highest status that a shell gives no meaning of its own.
pub const OWN_FAILURE: u8 = 125;

#[derive(clap::Args)]
pub struct Arguments {
    /// Write the trace to DIR, which must be new or empty [default: NAME-N in the trace home]
    #[arg(short, long, value_name = "DIR")]
    output_trace_dir: Option<PathBuf>,
    #[command(flatten)]
    options: record::Options,
    #[command(flatten)]
    hunt: Hunt,
    /// Delete the trace if the program succeeds
    #[arg(long)]
    keep_failed: bool,
    /// Print fast calls, stops by cause and the trace's size on stderr
    #[arg(long)]
    stats: bool,
    /// Write the trace's absolute path to this descriptor
    #[arg(long, value_name = "FD")]
    print_trace_dir: Option<u32>,
    /// The program, then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn run(mut self) -> Result<u8> {
        self.options.find_counter()?;
        if let Some((number, directory)) = self.hunt.as_attempt()? {
            self.options.vary_for_attempt(number);
            // The hunt itself chooses which trace to keep, and says so.
            self.keep_failed = false;
            return self.record(NewTrace::at(directory)?);
        }
        let trace = match self.output_trace_dir.take() {
            Some(directory) => NewTrace::at(directory)?,
            None => NewTrace::in_home(&self.command[0])?,
        };
        if let Some(descriptor) = self.print_trace_dir
            && let Err(error) = print_path(trace.path(), descriptor)
        {
            trace.discard();
            bail!(
                "cannot write to descriptor {descriptor}: {error}; give --print-trace-dir an open one"
            );
        }
        if self.hunt.until_fail { self.hunt.run(trace) } else { self.record(trace) }
    }

    fn record(&self, trace: NewTrace) -> Result<u8> {
        let recorded = record::run(&self.command, trace.path(), &self.options);
        let is_worthless = match &recorded {
            Ok(recorded) => self.keep_failed && recorded.status == 0,
            Err(error) => error.is::<CannotStart>(),
        };
        if is_worthless {
            trace.discard();
        } else if self.keep_failed {
            // Runs that began later may have taken the link, and passed.
            trace.become_latest();
            let command = home::replay_command(trace.path());
            complain(format_args!("kept the trace of this failure; replay it with\n  {command}"));
        }
        let recorded = recorded?;
        if self.stats {
            let _ = writeln!(io::stderr(), "{}", recorded.stats.to_string().trim_end());
        }
        Ok(shell_status(ExitStatus::from_raw(recorded.status)))
    }
}

fn print_path(path: &Path, descriptor: u32) -> io::Result<()> {
    let mut line = path.canonicalize()?.into_os_string();
    line.push("\n");
    sys::descriptor::duplicate(descriptor)?.write_all(line.as_encoded_bytes())
}

pub fn failure_status(error: &anyhow::Error) -> u8 {
    error.downcast_ref().map_or(OWN_FAILURE, CannotStart::exit_status)
}

pub fn shell_status(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.map_or(OWN_FAILURE, |code| code as u8)
}
