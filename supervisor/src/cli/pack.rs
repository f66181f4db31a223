//! `backspin pack`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output::Output;
use super::{TraceArgument, complain};
use crate::debug_info::{Collector, Wanted};
use crate::trace::Packer;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write, which must be new
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    wanted: Wanted,
    #[command(flatten)]
    trace: TraceArgument,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let (trace, path) = (self.trace.open()?, &self.output);
        let collector = Collector::new(&trace, &self.wanted)?;
        let output = Output::new(path)?;
        let cannot = || format!("cannot pack into {path:?}");
        let mut packer = Packer::new(&trace).with_context(cannot)?;
        if let Some(collector) = collector {
            let collection = collector.collect(packer.files()).with_context(cannot)?;
            collection.shortfalls.iter().for_each(|it| complain(format_args!("warning: {it}")));
            packer.attach(collection.attachments);
        }
        packer.write(&output.file).with_context(cannot)?;
        output.publish()?;
        if !packer.is_whole() {
            complain("warning: the trace is cut short; all that can be replayed has been packed");
        }
        Ok(0)
    }
}
