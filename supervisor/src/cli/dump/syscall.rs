//! Shows a syscall by what its row says of each argument.

use linux_raw_sys::general::AT_FDCWD;
use syscalls::{Errno, Sysno};
use trace_format::syscalls::uring::REGISTERED_FILE;
use trace_format::syscalls::{Args, Param, Syscall, command_name, describe};
use trace_format::{Addr, Call, Completion};

use super::text::name;
use crate::tracee::Signal;

fn padded(call: &Call) -> Args {
    std::array::from_fn(|index| call.args.get(index).copied().unwrap_or(0))
}

pub fn row(call: &Call) -> &'static Syscall {
    describe(call.number, &padded(call))
}

pub fn call(call: &Call) -> String {
    let row = row(call);
    let kinds = row.params().iter().chain(std::iter::repeat(&Param::Pointer));
    let args: Vec<_> =
        call.args.iter().zip(kinds).map(|(value, kind)| argument(*value, *kind, call)).collect();
    match Sysno::new(call.number as usize) {
        Some(_) => format!("{}({})", row.name(), args.join(", ")),
        None => format!("syscall_{}({})", call.number, args.join(", ")),
    }
}

pub fn completion(done: &Completion) -> String {
    let arity = describe(done.number, &done.syscall_args()).arity();
    let args = done.args.into_iter().take(arity).collect();
    let made = call(&Call { number: done.number, args, resume: Addr::NULL, digest: 0 });
    let named =
        if done.name.0.is_empty() { String::new() } else { format!(" of {}", name(done.name.0)) };
    format!("completed {made}{named} = {}", result(done.result, false))
}

fn argument(value: u64, kind: Param, call: &Call) -> String {
    let low = value as u32;
    match kind {
        Param::Fd if low as i32 == AT_FDCWD => "AT_FDCWD".into(),
        Param::Fd if value >> 30 == 1 => format!("registered file {}", value - REGISTERED_FILE),
        Param::Signal if (1..=64).contains(&low) => Signal(low as u8).to_string(),
        Param::Fd | Param::Int | Param::Signal => (low as i32).to_string(),
        Param::Unsigned => low.to_string(),
        Param::Long => (value as i64).to_string(),
        Param::Size => value.to_string(),
        Param::Mode if low != 0 => format!("0{low:o}"),
        Param::Command if let Some(name) = command_name(call.number, &padded(call)) => name.into(),
        Param::Flags | Param::Mode | Param::Command => hexadecimal(low.into()),
        Param::Pointer
        | Param::Text
        | Param::Texts
        | Param::Given { .. }
        | Param::Sent
        | Param::SentVectors
        | Param::SentMessage
        | Param::Out(_) => hexadecimal(value),
    }
}

fn hexadecimal(value: u64) -> String {
    if value == 0 { "0".into() } else { format!("{value:#x}") }
}

pub fn result(value: i64, is_address: bool) -> String {
    match Errno::from_ret(value as usize) {
        Err(errno) if let Some(name) = errno.name() => format!("-{name}"),
        Ok(_) if is_address => hexadecimal(value as u64),
        _ => value.to_string(),
    }
}
