//! The seccomp filters that a process has when it is found.
//!
//! They have no prefix that spares the recorder's calls, and may kill for any. So they are read, and must
//! allow the kinds of call that recording cannot do without. Later they are run on each injected call.

use std::io;
use std::rc::Rc;

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;
use rrpage::layout::{COMMONS, IMAGE, RESERVED};
use rustix::io::Errno;
use seccomp_filter::{IMAGE_FLAGS, IMAGE_PROTECTION};
use syscalls::Sysno;
use zerocopy::{FromBytes, IntoBytes};

use super::target::Refusal;
use crate::procfs::ProcDir;
use crate::record::seccomp::{Encoded, Program, let_through};
use crate::record::trapping::has_inherited_filter;
use crate::sys::ptrace;
use crate::tracee::{Stopped, Task, image, unfiltered};

const STRICT: &str = "1";
const NONE: &str = "0";

/// What the supervisor has a process call, with the arguments at which filters commonly look.
#[rustfmt::skip]
const INJECTED: &[(Sysno, &[u64])] = &[
    (Sysno::mmap, &[IMAGE.start.0, IMAGE.length, IMAGE_PROTECTION as u64, IMAGE_FLAGS as u64]),
    (Sysno::mmap, &[COMMONS.0, IMAGE.length, (PROT_READ | PROT_WRITE) as u64, (MAP_SHARED | MAP_FIXED_NOREPLACE) as u64, 3]),
    (Sysno::munmap, &[RESERVED.start.0, RESERVED.length]),
    (Sysno::madvise, &[COMMONS.0, IMAGE.length, MADV_DONTFORK as u64]),
    (Sysno::madvise, &[COMMONS.0, IMAGE.length, MADV_DONTDUMP as u64]),
    (Sysno::close, &[3]),
    (Sysno::brk, &[]),
    (Sysno::getpid, &[]),
    (Sysno::rt_sigaction, &[SIGSEGV as u64]),
    (Sysno::prctl, &[PR_SET_TSC as u64, PR_TSC_SIGSEGV as u64]),
    (Sysno::prctl, &[PR_SET_TSC as u64, PR_TSC_ENABLE as u64]),
    (Sysno::prctl, &[PR_SET_SYSCALL_USER_DISPATCH as u64, PR_SYS_DISPATCH_ON as u64]),
    (Sysno::prctl, &[PR_SET_SYSCALL_USER_DISPATCH as u64, PR_SYS_DISPATCH_OFF as u64]),
    (Sysno::prctl, &[PR_GET_TID_ADDRESS as u64]),
    (Sysno::prctl, &[PR_GET_CHILD_SUBREAPER as u64]),
];

/// What `rrpage` calls by itself, and what the vDSO's functions and interrupted calls become.
#[rustfmt::skip]
const OWN: &[(Sysno, &[u64])] = &[
    (Sysno::futex, &[COMMONS.0, FUTEX_WAIT as u64]),
    (Sysno::futex, &[COMMONS.0, FUTEX_WAKE as u64]),
    (Sysno::poll, &[COMMONS.0, 1]),
    (Sysno::fcntl, &[3, F_GETFL as u64]),
    (Sysno::clock_gettime, &[CLOCK_MONOTONIC as u64]),
    (Sysno::clock_getres, &[CLOCK_MONOTONIC as u64]),
    (Sysno::fstat, &[]), (Sysno::sched_yield, &[]), (Sysno::restart_syscall, &[]),
    (Sysno::gettimeofday, &[]), (Sysno::time, &[]), (Sysno::getcpu, &[]),
];

/// One thread's filters.
#[derive(Default)]
pub struct Filters {
    code: Vec<Vec<u64>>,
    /// `None` if they cannot be read.
    pub programs: Option<Vec<Rc<Program>>>,
}

pub fn has_any(thread: ProcDir) -> bool {
    thread.status_word("Seccomp").is_ok_and(|mode| mode != NONE)
}

pub fn check_right_to_read(pid: i32, thread: ProcDir, is_trusted: bool) -> Result<(), Refusal> {
    let may_read = || {
        Task(ProcDir::own().0).has_capability(CAP_SYS_ADMIN).unwrap_or(false)
            && !has_inherited_filter()
    };
    match thread.status_word("Seccomp").as_deref() {
        Ok(STRICT) => {
            Err(Refusal::new(pid, "it is in seccomp's strict mode", "record it from its start"))
        }
        Ok(mode) if mode != NONE && !is_trusted && !may_read() => Err(unreadable(pid)),
        _ => Ok(()),
    }
}

fn unreadable(pid: i32) -> Refusal {
    Refusal::new(
        pid,
        "it has a seccomp filter, which Backspin has no right to read and which might kill it for Backspin's calls",
        "run Backspin with CAP_SYS_ADMIN and under no filter itself, or add --trust-filters if the filter is a container's usual one",
    )
}

impl Filters {
    /// Reads a thread's filters, and judges them unless they are those of the thread before it.
    pub fn examine(
        pid: i32,
        stopped: &Stopped,
        before: Option<&Rc<Self>>,
        is_trusted: bool,
    ) -> Result<Rc<Self>, Refusal> {
        let code = if has_any(stopped.proc()) { read(stopped).ok() } else { Some(Vec::new()) };
        let Some(code) = code else {
            // Few filters allow this one, and recording only gets slower without it.
            unfiltered::obey(Box::new(|_, call, _| call != Sysno::userfaultfd));
            return if is_trusted { Ok(Rc::default()) } else { Err(unreadable(pid)) };
        };
        if let Some(same) = before.filter(|it| it.programs.is_some() && it.code == code) {
            return Ok(same.clone());
        }
        let decode = |code: &Vec<u64>| {
            Program::new(<[Encoded]>::ref_from_bytes(code.as_bytes()).ok()?).map(Rc::new)
        };
        let programs: Vec<_> =
            code.iter().map(decode).collect::<Option<_>>().ok_or_else(|| unreadable(pid))?;
        let passes =
            |site, (call, args): &(Sysno, &[u64])| let_through(&programs, site, *call, args);
        let allows = |call| passes(image::INJECTED, &(call, &[1, 1]));
        let can_get_files = allows(Sysno::open)
            || allows(Sysno::recvmsg) && (allows(Sysno::socketpair) || allows(Sysno::connect));
        let refused = (INJECTED.iter().find(|it| !passes(image::INJECTED, it)))
            .or_else(|| INJECTED[..1].iter().find(|it| !passes(trace_format::Addr::NULL, it)))
            .or_else(|| OWN.iter().find(|it| !passes(image::SYSCALL_MADE, it)));
        if let Some(call) = refused.map(|it| it.0).or((!can_get_files).then_some(Sysno::open)) {
            let cause =
                format!("its seccomp filter forbids {call}, which Backspin would have it call");
            return Err(Refusal::new(
                pid,
                cause,
                "record it from its start, where its filter is kept and Backspin's calls are spared",
            ));
        }
        if !programs.is_empty() {
            // Whoever forks for a twin has to reap, too.
            let (programs, may_reap) = (programs.clone(), allows(Sysno::wait4));
            unfiltered::obey(Box::new(move |site, call, args| {
                (may_reap || call != Sysno::clone) && let_through(&programs, site, call, args)
            }));
        }
        Ok(Rc::new(Self { code, programs: Some(programs) }))
    }

    pub fn is_empty(&self) -> bool {
        self.programs.as_ref().is_some_and(Vec::is_empty)
    }
}

/// For a thread that is being recorded already, so that nothing can be refused any more.
pub fn obey_filters_of(stopped: &Stopped) {
    let _ = Filters::examine(stopped.task().0, stopped, None, true);
}

fn read(stopped: &Stopped) -> io::Result<Vec<Vec<u64>>> {
    let mut all = Vec::new();
    loop {
        match ptrace::seccomp_filter(stopped.task().0, all.len()) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => return Ok(all),
            code => all.push(code?),
        }
    }
}
