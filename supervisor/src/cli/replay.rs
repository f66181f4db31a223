//! `backspin replay`.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;

use super::TraceArgument;
use super::record::shell_status;
use crate::{debugger, gdb, replay};

#[derive(clap::Args)]
pub struct Arguments {
    /// Replay to the end with no debugger
    #[arg(short, long, conflicts_with_all = ["dbgport", "gdb_arguments", "gdb_x"])]
    autopilot: bool,
    /// Wait for a debugger on this port (0 picks a free one)
    #[arg(short = 's', long, value_name = "PORT", conflicts_with_all = ["gdb_arguments", "gdb_x"])]
    dbgport: Option<u16>,
    /// Listen on this IPv4 address. Whoever can reach it can read the trace
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", value_parser = host, requires = "dbgport")]
    dbghost: Ipv4Addr,
    /// When a debugger disconnects, wait for another
    #[arg(short, long, requires = "dbgport")]
    keep_listening: bool,
    /// Replay even if this CPU lacks a feature that the program was offered
    #[arg(long)]
    ignore_cpu: bool,
    #[command(flatten)]
    options: debugger::Options,
    #[command(flatten)]
    client: gdb::ClientOptions,
    /// Run gdb's commands in FILE once it is connected
    #[arg(short = 'x', long, value_name = "FILE")]
    gdb_x: Vec<OsString>,
    #[command(flatten)]
    trace: TraceArgument,
    /// Passed on to gdb
    #[arg(last = true, value_name = "GDB-ARGS")]
    gdb_arguments: Vec<OsString>,
}

fn host(name: &str) -> Result<Ipv4Addr, std::net::AddrParseError> {
    if name == "localhost" { Ok(Ipv4Addr::LOCALHOST) } else { name.parse() }
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let trace = self.trace.open()?;
        replay::check_layout(&trace.header())?;
        if !self.ignore_cpu {
            replay::check_cpu(&trace.header())?;
        }
        if self.autopilot {
            replay::run(&trace, self.options.output)?;
        } else if let Some(port) = self.dbgport {
            let address = SocketAddrV4::new(self.dbghost, port);
            gdb::serve(&trace, &self.options, &self.client, address, self.keep_listening)?;
        } else {
            let scripts = self.gdb_x.into_iter().flat_map(|file| ["-x".into(), file]);
            let arguments: Vec<_> = scripts.chain(self.gdb_arguments).collect();
            return gdb::launch(&trace, &self.options, &self.client, &arguments).map(shell_status);
        }
        Ok(0)
    }
}
