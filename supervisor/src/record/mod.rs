//! The recorder.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    /// Send every syscall the slow way, through ptrace
    #[arg(short, long)]
    no_syscall_buffer: bool,
}

pub type Stats = String;

pub struct Recorded {
    /// As `wait` gives it.
    pub status: i32,
    pub stats: Stats,
}

#[derive(Debug, thiserror::Error)]
#[error("the recorder is not built yet")]
pub struct CannotStart;

impl CannotStart {
    pub fn exit_status(&self) -> u8 {
        125
    }
}

pub fn run(_command: &[OsString], _directory: &Path, _options: &Options) -> Result<Recorded> {
    Err(CannotStart.into())
}
