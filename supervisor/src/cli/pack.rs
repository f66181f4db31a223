//! `backspin pack`.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{TraceArgument, complain, output};
use crate::trace;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write, which must be new
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    trace: TraceArgument,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let (trace, path) = (self.trace.open()?, &self.output);
        let file = output::open(path, File::options().create_new(true))?;
        let packed = trace::pack(&trace, &file).inspect_err(|_| drop(fs::remove_file(path)));
        if !packed.with_context(|| format!("cannot pack into {path:?}"))? {
            complain("warning: the trace is cut short; all that can be replayed has been packed");
        }
        Ok(0)
    }
}
