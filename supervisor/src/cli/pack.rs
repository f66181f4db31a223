//! `backspin pack`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::examining::Additions;
use super::output::Output;
use super::{TraceArgument, complain};
use crate::trace::Packer;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write, which must be new
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    additions: Additions,
    #[command(flatten)]
    trace: TraceArgument,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let (trace, path) = (self.trace.open()?, &self.output);
        let output = Output::new(path)?;
        let cannot = || format!("cannot pack into {path:?}");
        let mut packer = Packer::new(&trace).with_context(cannot)?;
        self.additions.attach_to(&mut packer, &trace)?;
        packer.write(&output.file).with_context(cannot)?;
        output.publish()?;
        if !packer.is_whole() {
            complain("warning: the trace is cut short; all that can be replayed has been packed");
        }
        Ok(0)
    }
}
