//! `backspin replay`.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::rc::Rc;

use anyhow::Result;

use super::TraceArgument;
use super::record::shell_status;
use crate::{debugger, gdb, replay};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("serving").args(["dbgport", "dbghost"]).multiple(true)))]
pub struct Arguments {
    /// Replay to the end with no debugger
    #[arg(short, long, conflicts_with_all = ["serving", "gdb_arguments", "gdb_x"])]
    autopilot: bool,
    /// Wait for a debugger on this port (0 picks a free one)
    #[arg(short = 's', long, value_name = "PORT")]
    dbgport: Option<u16>,
    /// Wait on this IPv4 address. Whoever can reach it can read the trace [default: 127.0.0.1]
    #[arg(long, value_name = "HOST", value_parser = host)]
    dbghost: Option<Ipv4Addr>,
    /// When a debugger disconnects, wait for another
    #[arg(short, long, requires = "serving")]
    keep_listening: bool,
    /// Replay even if this CPU lacks a feature that the program was offered
    #[arg(long)]
    ignore_cpu: bool,
    /// With -a, reach the points of `record --points=rcb` without this CPU's branch counter
    #[arg(long, requires = "autopilot")]
    no_counter: bool,
    #[command(flatten)]
    options: debugger::Options,
    #[command(flatten)]
    at: super::time::At,
    #[command(flatten)]
    client: gdb::ClientOptions,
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
    pub fn run(mut self) -> Result<u8> {
        let trace = self.trace.open()?;
        replay::check_layout(&trace.header())?;
        if !self.ignore_cpu {
            replay::check_cpu(&trace.header())?;
        }
        self.at.apply_to(&mut self.options, &trace)?;
        self.client.arguments.append(&mut self.gdb_arguments);
        if self.autopilot {
            return replay::run(&trace, self.options.output, !self.no_counter).map(|()| 0);
        }
        let zone = super::time::Zone::of(&trace)?;
        let spell_time: gdb::SpellTime = Rc::new(move |time| zone.in_full(time));
        if self.dbgport.is_some() || self.dbghost.is_some() {
            let host = self.dbghost.unwrap_or(Ipv4Addr::LOCALHOST);
            let address = SocketAddrV4::new(host, self.dbgport.unwrap_or(0));
            gdb::serve(
                &trace,
                &self.options,
                &self.client,
                spell_time,
                address,
                self.keep_listening,
            )?;
        } else {
            return gdb::launch(&trace, &self.options, &self.client, spell_time).map(shell_status);
        }
        Ok(0)
    }
}
