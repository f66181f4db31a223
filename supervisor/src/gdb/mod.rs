//! The remote protocol, and starting gdb.
//!
//! A packet passes from `link` to `session`, which answers it or hands it through `stub` to
//! `gdbstub`. That calls on `target`, `breakpoints` and `host_io`. A request to run comes back to
//! `running`, and `stops` words the result.

mod breakpoints;
mod calls;
mod client;
mod commands;
mod conditions;
mod documents;
mod files;
mod host_io;
mod jumping;
mod link;
mod listener;
mod loader;
mod registers;
mod running;
mod session;
mod signals;
mod stops;
mod stub;
mod target;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::{Child, ExitStatus};
use std::time::Duration;

use anyhow::Result;

use self::client::Invocation;
pub use self::client::{ClientOptions, SCRIPT};
use self::listener::Listener;
use self::target::Inferior;
use crate::debugger::Options;
use crate::sys::process::block_signals;
use crate::trace::Trace;
use crate::tracee::Signal;

/// How soon a gdb that ends without connecting is noticed.
const GDB_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Waits for a debugger, and serves it until it goes. The next one finds the replay where it was.
pub fn serve(
    trace: &Trace,
    options: &Options,
    client: &ClientOptions,
    address: SocketAddrV4,
    keep_listening: bool,
) -> Result<()> {
    let mut inferior = Inferior::new(trace, options)?;
    let listener = Listener::bind(address)?;
    loop {
        let invocation = Invocation::new(client, &mut inferior, listener.address()?)?;
        let _ = io::stderr().write_all(invocation.announcement().as_bytes());
        let stream = listener.accept()?;
        if !keep_listening {
            drop(listener);
            return session::run(&mut inferior, stream);
        }
        session::run(&mut inferior, stream)?;
        inferior.forget_client()?;
    }
}

/// Starts gdb, connected to a replay, and returns when gdb does.
pub fn launch(trace: &Trace, options: &Options, client: &ClientOptions) -> Result<ExitStatus> {
    let mut inferior = Inferior::new(trace, options)?;
    let listener = Listener::bind(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
    let mut gdb = Invocation::new(client, &mut inferior, listener.address()?)?.start()?;
    let served = serve_child(inferior, listener, &mut gdb);
    let status = gdb.wait()?;
    served.map(|()| status)
}

fn serve_child(mut inferior: Inferior, listener: Listener, gdb: &mut Child) -> Result<()> {
    // The terminal sends these to its whole foreground group, but they are meant for gdb.
    block_signals(Signal::mask(&[Signal::SIGINT, Signal::SIGQUIT]))?;
    while gdb.try_wait()?.is_none() {
        if let Some(stream) = listener.accept_within(Some(GDB_CHECK_INTERVAL))? {
            drop(listener);
            return session::run(&mut inferior, stream);
        }
    }
    Ok(())
}
