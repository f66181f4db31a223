//! `backspin replay`.

use std::ffi::OsString;

use anyhow::Result;

use super::TraceArgument;
use super::record::shell_status;
use crate::{gdb, replay};

#[derive(clap::Args)]
pub struct Arguments {
    /// Replay to the end with no debugger
    #[arg(short, long, conflicts_with_all = ["dbgport", "gdb_arguments"])]
    autopilot: bool,
    /// Wait for a debugger on this loopback port (0 picks a free one)
    #[arg(short = 's', long, value_name = "PORT", conflicts_with = "gdb_arguments")]
    dbgport: Option<u16>,
    #[command(flatten)]
    trace: TraceArgument,
    /// Passed on to gdb
    #[arg(last = true, value_name = "GDB-ARGS")]
    gdb_arguments: Vec<OsString>,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let trace = self.trace.open()?;
        if self.autopilot {
            replay::run(&trace)?;
        } else if let Some(port) = self.dbgport {
            gdb::serve(&trace, port)?;
        } else {
            return gdb::launch(&trace, &self.gdb_arguments).map(shell_status);
        }
        Ok(0)
    }
}
