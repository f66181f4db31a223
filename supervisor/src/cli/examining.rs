//! The commands and options that examine a trace. The recorder-only build has `recorder_only.rs` in their place.

use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;

use super::{TraceArgument, complain, dump, explain, grep, manuals, ps, replay, timeline};
use crate::debug_info::{Collector, Wanted};
use crate::replay::{Divergence, UnfitCpu};
use crate::trace::{Packer, Trace};

pub use super::explain::explain_on_stderr;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

// These two are from `sysexits.h`.
const UNFIT_CPU: u8 = 69;
const DIVERGENCE: u8 = 70;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replay a trace: under gdb, unless told otherwise
    Replay(replay::Arguments),
    /// Find the events at which a line was written or read
    Grep(grep::Arguments),
    /// Say why a recorded process failed, and where the bad value came from
    Explain(explain::Arguments),
    /// List a trace's processes
    Ps(TraceArgument),
    /// Print a trace's events
    Dump(dump::Arguments),
    /// Draw what ran when, for Perfetto or as a web page
    Timeline(timeline::Arguments),
    /// Print the script that gives gdb Backspin's commands
    Gdbinit,
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man,
}

impl Command {
    /// Returns the exit status.
    pub fn run(self) -> u8 {
        let outcome: Result<u8> = match self {
            Self::Replay(arguments) => arguments.run(),
            Self::Grep(arguments) => return super::conclude(arguments.run(), grep::failure_status),
            Self::Explain(arguments) => arguments.run(),
            Self::Ps(trace) => trace.open().and_then(|trace| ps::run(&trace)),
            Self::Dump(arguments) => arguments.run(),
            Self::Timeline(arguments) => arguments.run(),
            Self::Gdbinit => super::print(crate::gdb::SCRIPT),
            Self::Completions { shell } => manuals::completions(shell, super::Command::command()),
            Self::Man => manuals::man_page(super::Command::command()),
        };
        super::conclude(outcome, failure_status)
    }
}

pub fn check_can_explain() -> Result<()> {
    Ok(())
}

/// The options of `pack` that read debug info.
#[derive(clap::Args)]
pub struct Additions {
    #[command(flatten)]
    wanted: Wanted,
}

impl Additions {
    pub fn attach_to(&self, packer: &mut Packer, trace: &Trace) -> Result<()> {
        if let Some(collector) = Collector::new(trace, &self.wanted)? {
            let collection = collector.collect(packer.files())?;
            collection.shortfalls.iter().for_each(|it| complain(format_args!("warning: {it}")));
            packer.attach(collection.attachments);
        }
        Ok(())
    }
}

/// Packs a trace that has no snapshots from an event on. `pack` is the file that is to be written.
pub fn pack_by_replay<'a>(trace: &'a Trace, event: u64, pack: &Path) -> Result<Packer<'a>> {
    // The packer keeps the snapshot's files open, so they need their names no longer than this.
    let scratch = tempfile::tempdir_in(std::path::absolute(pack)?.parent().unwrap_or(pack))?;
    crate::debugger::pack_by_replay(trace, event, scratch.path())
}

fn failure_status(error: &anyhow::Error) -> u8 {
    if error.is::<Divergence>() {
        DIVERGENCE
    } else if error.is::<UnfitCpu>() {
        UNFIT_CPU
    } else {
        super::failure_status(error)
    }
}
