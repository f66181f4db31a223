//! `backspin record`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Result, bail};
use clap::ArgGroup;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::home::{self, NewTrace};
use super::hunt::{Hunt, INTERRUPTING};
use super::{complain, examining};
use crate::procfs::ProcDir;
pub use crate::record::OWN_FAILURE;
use crate::record::{self, Attached, CannotStart, Fate, Recorded, Target};
use crate::tracee::Signal;
use crate::{sys, trace};

/// What only a program that Backspin starts can have.
const NOT_WITH_PID: [&str; 8] =
    ["command", "until_fail", "keep_failed", "explain", "wait", "timeout", "cpu", "num_cores"];

#[derive(clap::Args)]
#[command(group = ArgGroup::new("attach").args(["pid", "tree", "trust_filters"]).multiple(true).conflicts_with_all(NOT_WITH_PID))]
pub struct Arguments {
    /// Write the trace to DIR, which must be new or empty [default: NAME-N in the trace home]
    #[arg(short, long, value_name = "DIR")]
    output_trace_dir: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    options: record::Options,
    #[command(flatten)]
    hunt: Hunt,
    /// Delete the trace if the program succeeds
    #[arg(long)]
    keep_failed: bool,
    /// After a failure, print on stderr what `backspin explain` says of it; implies --wait
    #[arg(long, hide = !cfg!(feature = "replay"))]
    explain: bool,
    /// Print fast calls, stops by cause, the longest pause and the trace's size on stderr
    #[arg(long)]
    stats: bool,
    /// Write the trace's absolute path to this descriptor
    #[arg(long, value_name = "FD")]
    print_trace_dir: Option<u32>,
    /// The program, then its arguments
    #[arg(required_unless_present = "pid", trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn run(mut self) -> Result<u8> {
        self.options.check()?;
        self.options.find_counter()?;
        if self.explain {
            examining::check_can_explain()?;
            self.options.stay_as_parent();
        }
        if let Some((number, expected_length, directory)) = self.hunt.as_attempt()? {
            self.options.vary_for_attempt(number, expected_length);
            // The hunt itself chooses which trace to keep, and says so.
            (self.keep_failed, self.explain) = (false, false);
            return self.record(NewTrace::at(directory)?);
        }
        let family = self.target.pid().map(|_| self.target.examine()).transpose()?;
        if family.is_some() {
            self.options.vary_for_attach();
        }
        let name = match &family {
            Some(family) => OsString::from_vec(ProcDir(family[0]).comm().unwrap_or_default()),
            None => self.command[0].clone(),
        };
        let trace = match self.output_trace_dir.take() {
            Some(directory) => NewTrace::at(directory)?,
            None => NewTrace::in_home(&name)?,
        };
        if let Some(descriptor) = self.print_trace_dir
            && let Err(error) = print_path(trace.path(), descriptor)
        {
            trace.discard();
            bail!(
                "cannot write to descriptor {descriptor}: {error}; give --print-trace-dir an open one"
            );
        }
        match family {
            Some(family) => self.attach(&family, trace),
            None if self.hunt.until_fail => {
                let (status, failure) = self.hunt.run(trace, self.options.is_chaotic())?;
                failure.inspect(|trace| self.explain(trace));
                Ok(status)
            }
            None => self.record(trace),
        }
    }

    fn attach(&self, family: &[i32], trace: NewTrace) -> Result<u8> {
        let (directory, mut unwanted) = (trace.path().to_owned(), Some(trace));
        let conclude = |Attached { length, trace_bytes, status, stats }: &Attached| {
            unwanted = None;
            if self.stats {
                let _ = writeln!(io::stderr(), "{}", stats.to_string().trim_end());
            }
            let fate = match status.map(ExitStatus::from_raw).map(|it| (it.code(), it.signal())) {
                Some((_, Some(signal))) => format!("died of {}", Signal(signal as u8)),
                Some((code, _)) => format!("exited with status {}", code.unwrap_or_default()),
                None => "runs on".into(),
            };
            let (pid, command, tenths) =
                (family[0], home::replay_command(&directory), length.as_millis() / 100);
            complain(format_args!(
                "recorded process {pid} for {}.{} s and kept {} MB; it {fate}; replay it with: {command}",
                tenths / 10,
                tenths % 10,
                trace_bytes.div_ceil(1_000_000),
            ));
        };
        let ended =
            record::run_attached((&self.target, family), &directory, &self.options, conclude);
        // The trace of a tracer that has died replays as far as it goes.
        if let (Err(_), Some(trace)) =
            (&ended, unwanted.filter(|_| record::replayable_size(&directory).is_none()))
        {
            trace.discard();
        }
        Ok(ended?.map_or(0, shell_status))
    }

    fn record(&self, trace: NewTrace) -> Result<u8> {
        let (directory, mut trace) = (trace.path().to_owned(), Some(trace));
        let starter = std::process::id();
        let ended = record::run(&self.command, &directory, &self.options, |recorded| {
            trace.take().map_or(Fate::Discarded, |trace| self.conclude(trace, recorded))
        });
        if let (Err(error), Some(trace)) = (&ended, trace)
            && error.is::<CannotStart>()
        {
            trace.discard();
        }
        let status = ended?;
        let is_interrupted =
            status.signal().is_some_and(|it| Signal(it as u8).bit() & INTERRUPTING != 0);
        if std::process::id() == starter && !status.success() && !is_interrupted {
            self.explain(&directory);
        }
        Ok(end_as(status))
    }

    fn explain(&self, trace: &Path) {
        // A program that could not start has left no trace, and has said why.
        if self.explain && trace::last_written(trace).is_some() {
            // The program's parent has blocked them all, and Ctrl-C has to work again.
            let _ = sys::process::set_signal_mask(0);
            if let Err(error) = examining::explain_on_stderr(trace) {
                complain(format_args!("cannot explain the failure: {error:#}"));
            }
        }
    }

    /// All that is done once the trace is whole, and before the program's parent sees it end.
    fn conclude(&self, trace: NewTrace, recorded: &Recorded) -> Fate {
        let is_unwanted = self.keep_failed && recorded.status == 0;
        if is_unwanted {
            trace.discard();
        } else if self.keep_failed {
            // Runs that began later may have taken the link, and passed.
            trace.become_latest();
            let command = home::replay_command(trace.path());
            complain(format_args!("kept the trace of this failure; replay it with\n  {command}"));
        }
        if self.stats {
            let _ = writeln!(io::stderr(), "{}", recorded.stats.to_string().trim_end());
        }
        if is_unwanted { Fate::Discarded } else { Fate::Kept }
    }
}

/// Dies of the same signal, if one is in `status`, but leaves no core. PID 1 cannot, and exits.
pub fn end_as(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal() {
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        let _ = sys::query::set_ignored(signal as u32, false);
        let _ = sys::process::raise_unblocked(signal as u32);
    }
    shell_status(status)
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
