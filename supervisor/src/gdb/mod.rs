//! Serves a [`Debugger`](crate::debugger::Debugger) over gdb's remote protocol, and starts gdb.
//!
//! The *client* is the program at the other end: gdb, lldb or Delve. Its packets arrive in
//! [`adapter`], which hands them to `gdbstub`. That calls the traits in [`target`], which act on the
//! [`session`]. The other modules are the session's parts, and know nothing of it.

mod adapter;
mod allocations;
mod breakpoints;
mod checkpoints;
mod companions;
mod conditions;
mod files;
mod inferior;
mod invocation;
mod listener;
mod loader;
mod plan;
mod proc_files;
mod registers;
mod session;
mod signal_relay;
mod signals;
mod symbols;
mod target;
mod threads;
mod tls;
mod vdso;
mod xml;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::{Child, ExitStatus};
use std::time::Duration;

use anyhow::Result;

use self::invocation::Invocation;
pub use self::invocation::{ClientOptions, SCRIPT};
use self::listener::Listener;
use self::session::Session;
pub use self::session::SpellTime;
use crate::debugger::Options;
use crate::trace::Trace;

/// How soon a gdb that ends without connecting is noticed.
const GDB_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Waits for a debugger, and serves it until it goes. The next one finds the replay where it was.
pub fn serve(
    trace: &Trace,
    options: &Options,
    client: &ClientOptions,
    spell_time: SpellTime,
    address: SocketAddrV4,
    keep_listening: bool,
) -> Result<()> {
    let mut session = Session::new(trace, options, spell_time)?;
    let listener = Listener::bind(address)?;
    loop {
        let invocation = Invocation::new(client, &mut session, listener.address()?)?;
        let _ = io::stderr().write_all(invocation.announcement().as_bytes());
        tell_of_end(&session);
        let stream = listener.accept()?;
        if !keep_listening {
            drop(listener);
            return adapter::serve(&mut session, stream);
        }
        adapter::serve(&mut session, stream)?;
        session = session.for_next_client()?;
    }
}

/// Starts gdb, connected to a replay, and returns when gdb does.
pub fn launch(
    trace: &Trace,
    options: &Options,
    client: &ClientOptions,
    spell_time: SpellTime,
) -> Result<ExitStatus> {
    let mut session = Session::new(trace, options, spell_time)?;
    let listener = Listener::bind(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
    tell_of_end(&session);
    let mut gdb = Invocation::new(client, &mut session, listener.address()?)?.start()?;
    let served = serve_child(&mut session, listener, &mut gdb);
    let status = gdb.wait()?;
    served.map(|()| status)
}

/// A client shows nothing of the stop at which it connects.
fn tell_of_end(session: &Session) {
    if let Some(line) = session.describe_end() {
        let _ = writeln!(io::stderr(), "{line}");
    }
}

fn serve_child(session: &mut Session, listener: Listener, gdb: &mut Child) -> Result<()> {
    signal_relay::start(gdb)?;
    while gdb.try_wait()?.is_none() {
        if let Some(stream) = listener.accept_within(Some(GDB_CHECK_INTERVAL))? {
            drop(listener);
            return adapter::serve(session, stream);
        }
    }
    Ok(())
}
