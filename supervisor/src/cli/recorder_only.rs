//! What the recorder-only build has in place of `examining.rs`: it says which build has the rest.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::trace::{Packer, Trace};

pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (recorder only)");

const ONLY_IN_FULL_BUILD: &str = "only in the full build, which has the cargo feature `replay`, and this \
    is the recorder-only build; `backspin pack -o FILE` the trace, and give FILE to the full build";

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(hide = true, disable_help_flag = true)]
    #[command(aliases = ["explain", "grep", "ps", "dump", "timeline", "gdbinit", "completions", "man"])]
    Replay {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        ignored: Vec<OsString>,
    },
}

impl Command {
    /// Returns the exit status.
    pub fn run(self) -> u8 {
        super::complain(format_args!("that command is {ONLY_IN_FULL_BUILD}"));
        super::USAGE
    }
}

pub fn check_can_explain() -> Result<()> {
    bail!("--explain is {ONLY_IN_FULL_BUILD}")
}

pub fn explain_on_stderr(_: &Path) -> Result<()> {
    check_can_explain()
}

#[derive(clap::Args)]
pub struct Additions {
    #[arg(long, hide = true)]
    debug_info: bool,
    #[arg(long, hide = true, alias = "debug-dir")]
    sources: Vec<OsString>,
}

impl Additions {
    pub fn attach_to(&self, _: &mut Packer, _: &Trace) -> Result<()> {
        ensure!(
            !self.debug_info && self.sources.is_empty(),
            "--debug-info and --sources are {ONLY_IN_FULL_BUILD}"
        );
        Ok(())
    }
}

pub fn pack_by_replay<'a>(_: &'a Trace, _: u64, _: &std::path::Path) -> Result<Packer<'a>> {
    anyhow::bail!(
        "the trace has no snapshot to cut it at, and this build cannot replay it to take one; pack \
         all of it, and cut that with the full build"
    )
}
