//! `backspin timeline`: a picture of what ran when.

mod chrome;
mod page;
mod tracks;

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::TraceArgument;
use super::output::Output;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    trace: TraceArgument,
    /// The file to write: Chrome trace JSON, which Perfetto opens
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Write one self-contained web page instead
    #[arg(long)]
    html: bool,
}

impl Arguments {
    /// A damaged trace is drawn up to the damage, and is an error afterwards.
    pub fn run(self) -> Result<u8> {
        let trace = self.trace.open()?;
        let output = Output::replacing(&self.output)?;
        let mut out = BufWriter::new(&output.file);
        let (tracks, outcome) = tracks::read(&trace);
        let written = if self.html {
            page::write(&tracks, &mut out)
        } else {
            chrome::write(&tracks, &mut out)
        };
        let cannot = || format!("cannot write {:?} (choose another file with -o)", self.output);
        written.and_then(|()| out.flush()).with_context(cannot)?;
        drop(out);
        output.publish()?;
        outcome.map(|()| 0)
    }
}
