//! What must hold for every row.

use backspin_trace_format::syscalls::{
    Fault, FileCall, Handler, Memory, Output, Param, Plan, SlowCall, Syscall, Wait, describe,
    finish, prepare, rows, sent,
};
use backspin_trace_format::{Addr, Span};
use linux_raw_sys::{general as kernel, ioctl as request};
use syscalls::Sysno::{self, *};
use zerocopy::IntoBytes;

use crate::raw::padded;

/// A row, and all that can stand in for it.
pub fn family(row: &'static Syscall) -> Vec<&'static Syscall> {
    std::iter::once(row).chain(row.cases().flat_map(|case| family(&case.row))).collect()
}

fn row(number: Sysno, args: &[u64]) -> &'static Syscall {
    describe(number.id() as u32, &padded(args))
}

fn has_outputs(row: &Syscall) -> bool {
    row.params().iter().any(|param| matches!(param, Param::Out(_)))
}

fn errno(row: &Syscall) -> Option<i32> {
    if let Handler::Slow(SlowCall::Refuse { errno, .. }) = row.handler() {
        Some(errno as i32)
    } else {
        None
    }
}

#[test]
fn every_syscall_has_a_row() {
    for number in (0..1024).filter_map(Sysno::new) {
        assert!(family(row(number, &[])).iter().all(|row| row.name() == number.name()), "{number}");
    }
}

#[test]
fn what_is_unknown_is_refused_as_the_kernel_would() {
    for number in [400, 1000, u32::MAX] {
        assert_eq!(errno(describe(number, &[0; 6])), Some(libc::ENOSYS));
    }
    assert_eq!(errno(row(fcntl, &[0, 9999])), Some(libc::EINVAL));
    assert_eq!(errno(row(prctl, &[9999])), Some(libc::EINVAL));
    assert_eq!(errno(row(madvise, &[0, 0, 9999])), Some(libc::EINVAL));
    assert_eq!(errno(row(futex, &[0, 99])), Some(libc::ENOSYS));
    assert_eq!(row(ioctl, &[0, 0x4008_eeee]).handler(), Handler::Slow(SlowCall::Undescribed));
}

#[test]
fn arguments_choose_the_row() {
    let flags = u64::from(kernel::O_TRUNC | kernel::O_WRONLY);
    assert_eq!(row(openat, &[0, 0, 1]).handler(), Handler::Plain);
    assert!(matches!(
        row(openat, &[0, 0, flags]).handler(),
        Handler::File(FileCall::Resize { .. })
    ));
    assert_eq!(row(prlimit64, &[0, 0, 0, 8]).handler(), Handler::Plain);
    assert_eq!(row(prlimit64, &[0, 0, 1 << 32]).handler(), Handler::Slow(SlowCall::SetLimit));
    assert_eq!(row(futex, &[0, kernel::FUTEX_WAKE_PRIVATE.into()]).handler(), Handler::Wake);
    // musl sign-extends requests, and the kernel reads only the low half.
    assert_eq!(row(ioctl, &[0, request::TCGETS2 as i32 as u64]).handler(), Handler::Plain);
}

#[test]
fn some_arguments_keep_a_call_from_waiting() {
    let wait = |number, args: &[u64]| row(number, args).wait(&padded(args));
    assert_eq!(wait(poll, &[0, 0, u64::MAX]), Wait::Always);
    assert_eq!(wait(poll, &[0, 0, 1 << 32]), Wait::Rarely);
    assert_eq!(wait(wait4, &[0, 0, libc::WNOHANG as u64]), Wait::Rarely);
    assert_eq!(wait(recvmsg, &[0, 0, libc::MSG_TRUNC as u64]), Wait::UntilReadable);
    assert_eq!(wait(recvmsg, &[0, 0, libc::MSG_DONTWAIT as u64]), Wait::Rarely);
}

#[test]
fn no_command_is_listed_twice() {
    for row in rows().flat_map(|(_, row)| family(row)) {
        let mut names: Vec<_> = row.cases().flat_map(|case| case.names()).collect();
        names.sort();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}

#[test]
fn outputs_that_cannot_move_belong_to_calls_that_never_wait() {
    for row in rows().flat_map(|(_, row)| family(row)) {
        if row.params().iter().any(|param| matches!(param, Param::Out(Output::Indirect { .. }))) {
            assert_eq!(row.wait(&[1; 6]), Wait::Never, "{}", row.name());
        }
    }
}

/// A few pages from address zero.
struct Small(Vec<u8>);

impl Small {
    fn at(&mut self, at: Addr, length: usize) -> Result<&mut [u8], Fault> {
        self.0.get_mut(at.0 as usize..).and_then(|rest| rest.get_mut(..length)).ok_or(Fault)
    }
}

impl Memory for Small {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        self.at(at, into.len()).map(|bytes| into.copy_from_slice(bytes))
    }

    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault> {
        self.at(at, bytes.len()).map(|into| into.copy_from_slice(bytes))
    }

    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault> {
        let bytes = self.at(from, length as usize)?.to_vec();
        self.write(to, &bytes)
    }
}

#[test]
fn nonsense_causes_no_panic_and_no_hang() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut nonsense = || match random.u8(..8) {
        0 => random.u64(..),
        1 => u64::MAX - random.u64(..20),
        2 | 3 => random.u64(..4),
        _ => random.u64(..1024) * 8,
    };
    let scratch = Span { start: Addr(4096), length: 4096 };
    let rows = rows().flat_map(|(_, row)| family(row));
    for row in rows.filter(|row| has_outputs(row) || row.name().contains("write")) {
        let words: Vec<u64> = (0..1024).map(|_| nonsense()).collect();
        let memory = &mut Small(words.as_bytes().to_vec());
        for round in 0..200 {
            let (args, mut plan) = ([(); 6].map(|()| nonsense()), Plan::default());
            assert_eq!(prepare(row, &args, None, memory, &mut plan), Ok(args));
            if round % 3 > 0 {
                let _ = prepare(row, &args, Some(scratch), memory, &mut plan);
            }
            if round % 3 > 1 {
                plan.as_mut_bytes().as_chunks_mut().0.fill_with(|| nonsense().to_le_bytes());
            }
            let _ = finish(row, &args, &plan, nonsense() as i64, memory, &mut |_| ());
            let _ = sent(row, &args, nonsense() as i64, memory, &mut |_| ());
        }
    }
}
