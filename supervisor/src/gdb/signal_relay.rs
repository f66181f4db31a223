//! Passes a `SIGINT` that was sent to Backspin on to the debugger that it started.
//!
//! A front end interrupts a debugger by signalling the process that it started, which is this one. A
//! terminal signals the whole process group, as do some front ends, and gdb must not be signalled
//! again then: it takes a second `SIGINT` as a reason to disconnect. A signal does not say whether
//! it was sent to the group, so one more process waits in the group, as a witness.

use std::io;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::debugger::Signal;
use crate::procfs::ProcDir;
use crate::sys::process;

/// The kernel signals the members of a group one after another, within this time.
const DELIVERY_TIME: Duration = Duration::from_millis(20);

pub fn start(debugger: &Child) -> io::Result<()> {
    process::block_signals(Signal::mask(&[Signal::SIGINT, Signal::SIGQUIT]))?;
    let debugger = debugger.id() as i32;
    let relay = move || {
        let mut witness = Witness::start();
        loop {
            while process::take_signal(Signal::SIGINT.bit(), Duration::from_secs(3600)).is_none() {}
            std::thread::sleep(DELIVERY_TIME);
            if std::mem::replace(&mut witness, Witness::start())
                .is_ok_and(|witness| !witness.was_signalled())
            {
                let _ = process::signal_process(debugger, Signal::SIGINT.0.into());
            }
        }
    };
    process::spawn_without_signals("signal-relay", relay).map(drop)
}

/// It inherits a mask that keeps every signal pending, and it ends when Backspin does.
struct Witness(Child);

impl Witness {
    fn start() -> io::Result<Self> {
        let mut command = Command::new("cat");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }

    fn was_signalled(&self) -> bool {
        let pending = ProcDir(self.0.id() as i32).status_masks(["ShdPnd"]);
        pending.is_ok_and(|[pending]| pending & Signal::SIGINT.bit() != 0)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}
