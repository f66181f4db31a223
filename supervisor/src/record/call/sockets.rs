//! What the recorder has to know of a socket whose call it has disturbed.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use linux_raw_sys::errno::{EAGAIN, EALREADY, EINPROGRESS};
use linux_raw_sys::general::__NR_connect;
use linux_raw_sys::net::{SO_RCVTIMEO_OLD, SO_SNDTIMEO_OLD, SOL_SOCKET};
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};
use syscalls::Sysno;
use trace_format::Addr;
use trace_format::syscalls::Wait;
use zerocopy::IntoBytes;

use super::made::Call;
use crate::record::failure::refusable;
use crate::record::files;
use crate::sys;
use crate::tracee::{Stopped, Task};

/// The kernel's name for a socket's protocol. `None` for any other file.
fn protocol(task: Task, fd: u32) -> Option<Vec<u8>> {
    let mut name = [0; 32];
    let length = rustix::fs::getxattr(files::link(task, fd), "system.sockprotoname", &mut name);
    Some(name[..length.ok()?.saturating_sub(1)].into())
}

/// Before Linux 5.15, a Unix socket's name does not tell.
pub(super) fn is_stream(task: Task, fd: u32) -> bool {
    let streams: [&[u8]; _] = [b"TCP", b"TCPv6", b"MPTCP", b"MPTCPv6", b"UNIX-STREAM"];
    protocol(task, fd).is_some_and(|name| streams.contains(&&name[..]))
}

/// Which of its socket's timeouts would end a call's wait. `None` if it waits for no socket.
pub fn timeout_of(task: Task, call: &Call) -> Option<Timeout> {
    let kind = match call.wait {
        Wait::UntilReadable => Timeout::Recv,
        Wait::UntilWritable => Timeout::Send,
        _ if call.number == __NR_connect => Timeout::Send,
        _ => return None,
    };
    protocol(task, call.args[0] as u32).map(|_| kind)
}

/// Has the task ask for that timeout, which is `None` if it is not set. `spare` has room for three words.
pub fn ask_timeout(
    stopped: &mut Stopped,
    call: &Call,
    spare: Addr,
) -> io::Result<Option<Duration>> {
    let option = match timeout_of(stopped.task(), call) {
        Some(Timeout::Recv) => SO_RCVTIMEO_OLD,
        Some(Timeout::Send) => SO_SNDTIMEO_OLD,
        None => return Ok(None),
    };
    // A `timeval`, and its length.
    stopped.write(spare, [0u64, 0, 16].as_bytes())?;
    let args = [call.args[0], SOL_SOCKET.into(), option.into(), spare.0, spare.0 + 16];
    refusable(stopped.inject(Sysno::getsockopt, &args))?.ok();
    let [seconds, microseconds]: [u64; 2] = stopped.read_value(spare)?;
    let timeout = Duration::from_secs(seconds).saturating_add(Duration::from_micros(microseconds));
    Ok(Some(timeout).filter(|it| !it.is_zero()))
}

/// The same for a task that can make no call for us. Containers refuse this way of finding out.
pub fn peek_timeout(task: Task, call: &Call) -> Option<Duration> {
    peek(task, call)?
}

/// Whether a socket is known to have no such timeout.
pub fn has_no_timeout(task: Task, call: &Call) -> bool {
    peek(task, call) == Some(None)
}

fn peek(task: Task, call: &Call) -> Option<Option<Duration>> {
    let kind = timeout_of(task, call)?;
    socket_timeout(files::duplicate(task, call.args[0] as u32).ok()?, kind).ok()
}

/// How many bytes a read waits for: a stream's `SO_RCVLOWAT`, or a terminal's `VMIN`.
pub(super) fn least_read(task: Task, fd: u32) -> Option<u64> {
    let file = files::duplicate(task, fd).ok()?;
    if is_stream(task, fd) {
        return sys::query::receive_low_water(file.as_fd()).ok().map(u64::from);
    }
    // The master of a pseudo-terminal answers with its slave's settings, and has none of its own.
    let settings = tcgetattr(&file).ok().filter(|_| !sys::query::is_pty_master(file.as_fd()))?;
    let counts = !settings.local_modes.contains(LocalModes::ICANON)
        && settings.special_codes[SpecialCodeIndex::VTIME] == 0;
    counts.then(|| settings.special_codes[SpecialCodeIndex::VMIN].into())
}

/// The result of a call whose socket's timeout has passed.
pub fn timed_out(task: Task, call: &Call) -> u64 {
    let is_local = || protocol(task, call.args[0] as u32).is_some_and(|it| it.starts_with(b"UNIX"));
    let errno = if call.number == __NR_connect && !is_local() { EINPROGRESS } else { EAGAIN };
    u64::from(errno).wrapping_neg()
}

/// A `connect` that the kernel has restarted takes its own first try for an earlier call.
pub fn first_result(call: &Call, result: u64) -> u64 {
    let is_repeat = call.restarted && call.number == __NR_connect;
    let [already, in_progress] = [EALREADY, EINPROGRESS].map(|it| u64::from(it).wrapping_neg());
    if is_repeat && result == already { in_progress } else { result }
}
