//! Puts the program's filters into the kernel. This serves the pass-through loop too.

use std::io;
use std::sync::LazyLock;

use linux_raw_sys::general::{__NR_prctl, __NR_seccomp};
use linux_raw_sys::prctl::{PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP};
use linux_raw_sys::ptrace::{
    BPF_MAXINSNS, SECCOMP_MODE_FILTER, SECCOMP_MODE_STRICT, SECCOMP_SET_MODE_FILTER,
    SECCOMP_SET_MODE_STRICT,
};
use rrpage::layout::{IMAGE, RESERVED};
use seccomp_filter::Places;
use syscalls::Sysno;
use trace_format::syscalls::Args;
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use super::bpf::Encoded;
use crate::record::failure::refusable;
use crate::tracee::{Memory, Stopped, image};

/// The kernel's `sock_fprog`.
type Header = [u64; 2];

const ROOM: usize = size_of::<Header>() + BPF_MAXINSNS as usize * size_of::<Encoded>();
/// A filter is handed to the kernel from the end of `rrpage`'s pages, where the program cannot write.
const STAGE: Addr = IMAGE.start.offset(IMAGE.length - ROOM as u64);
const _: () = assert!(image::BYTES.len() + ROOM <= IMAGE.length as usize);
const _: () = assert!(RESERVED.length.is_power_of_two());
const _: () = assert!(RESERVED.start.0.is_multiple_of(RESERVED.length));

static PREFIX: LazyLock<Vec<Encoded>> = LazyLock::new(|| {
    let places = Places {
        start: RESERVED.start.0,
        length: RESERVED.length,
        injected: image::INJECTED.0,
        own: [image::SYSCALL_MADE.0, image::DOORBELL_RUNG.0],
    };
    seccomp_filter::prefix(&places).iter().map(Encoded::from).collect()
});

/// What a call asks seccomp for.
#[derive(Clone, Copy)]
pub enum Request {
    Strict,
    /// The flags, and the address of the `sock_fprog`.
    Filter(u32, Addr),
}

impl Request {
    /// `None` for any other call, and for one that the kernel rejects out of hand.
    pub fn of(number: u32, [command, second, third, ..]: Args) -> Option<Self> {
        if number == __NR_seccomp {
            return match (command as u32, second as u32, third) {
                (SECCOMP_SET_MODE_FILTER, flags, _) => Some(Self::Filter(flags, Addr(third))),
                (SECCOMP_SET_MODE_STRICT, 0, 0) => Some(Self::Strict),
                _ => None,
            };
        }
        match (number == __NR_prctl, command as u32, u32::try_from(second).ok()?) {
            (true, PR_SET_SECCOMP, SECCOMP_MODE_FILTER) => Some(Self::Filter(0, Addr(third))),
            (true, PR_SET_SECCOMP, SECCOMP_MODE_STRICT) => Some(Self::Strict),
            _ => None,
        }
    }
}

/// Why a task has made a seccomp stop. Of the filters that ask for one, the newest gives the reason.
#[derive(Clone, Copy, PartialEq)]
pub enum Trapped {
    /// Only the recorder's filter objects.
    Native,
    Foreign,
    /// Strict mode forbids the call.
    NotStrict,
    /// The program has jumped to the site of injected calls, or its filter asks for a tracer. It has
    /// none of its own, so the call is to fail with `ENOSYS`.
    Unasked,
}

impl Trapped {
    pub fn of(stopped: &Stopped) -> io::Result<Self> {
        Ok(match stopped.event_message()? as u32 {
            seccomp_filter::NATIVE_ABI => Self::Native,
            seccomp_filter::FOREIGN_ABI => Self::Foreign,
            seccomp_filter::NOT_STRICT => Self::NotStrict,
            _ => Self::Unasked,
        })
    }

    /// Whether merely resuming the task would let the call past the program's filters.
    pub fn is_refused(self) -> bool {
        matches!(self, Self::NotStrict | Self::Unasked)
    }
}

/// Whether the kernel takes a filter as long as this one is with its prefix.
pub fn fits(filter: &[Encoded]) -> bool {
    PREFIX.len() + filter.len() <= BPF_MAXINSNS as usize
}

/// Readies a task for the filter that stands in for strict mode, and gives that filter.
pub fn strict_filter(stopped: &mut Stopped) -> io::Result<Vec<Encoded>> {
    // Strict mode needs no privilege. A thread in it cannot tell that the flag is set.
    stopped.inject(Sysno::prctl, &[PR_SET_NO_NEW_PRIVS.into(), 1])?;
    Ok(seccomp_filter::strict().iter().map(Encoded::from).collect())
}

/// Adds a filter that [`fits`] to a task that has `rrpage`, and gives the kernel's result.
pub fn install(
    stopped: &mut Stopped,
    memory: &Memory,
    flags: u32,
    filter: &[Encoded],
) -> io::Result<i64> {
    let code = STAGE + size_of::<Header>() as u64;
    let header: Header = [(PREFIX.len() + filter.len()) as u64, code.0];
    memory.poke(STAGE, &[header.as_bytes(), PREFIX.as_bytes(), filter.as_bytes()].concat())?;
    let args = [SECCOMP_SET_MODE_FILTER.into(), flags.into(), STAGE.0];
    let outcome = refusable(stopped.inject(Sysno::seccomp, &args))?;
    Ok(outcome.map_or_else(|errno| -i64::from(errno.raw_os_error()), |result| result as i64))
}

/// The registers with which a task in a seccomp stop makes its call past the program's filters. It has
/// to stop at the call's end, to get its own address back.
pub fn vouch_for(registers: &Registers) -> Registers {
    Registers { rip: image::INJECTED.0, ..*registers }
}
