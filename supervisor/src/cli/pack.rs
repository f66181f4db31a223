//! `backspin pack`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output::Output;
use super::{TraceArgument, complain};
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
        let output = Output::new(path)?;
        let packed = trace::pack(&trace, &output.file);
        let is_whole = packed.with_context(|| format!("cannot pack into {path:?}"))?;
        output.publish()?;
        if !is_whole {
            complain("warning: the trace is cut short; all that can be replayed has been packed");
        }
        Ok(0)
    }
}
