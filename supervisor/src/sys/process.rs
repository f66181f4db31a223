//! Starting, signalling and waiting for processes.

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, io, ptr};

use linux_raw_sys::general::{
    __WALL, __WNOTHREAD, CLD_DUMPED, CLD_EXITED, CLD_KILLED, P_ALL, P_PID, SIG_BLOCK, SIG_SETMASK,
    SIG_UNBLOCK, SIGCHLD, WEXITED, WNOHANG, WNOWAIT, WSTOPPED,
};
use linux_raw_sys::ptrace::{
    SECCOMP_FILTER_FLAG_SPEC_ALLOW, SECCOMP_SET_MODE_FILTER, sock_filter, sock_fprog,
};
use syscalls::{Sysno, syscall};

use super::checked;

/// Runs `child` in a new process, which exits with the status that it returns.
///
/// Other threads do not exist in the child, so `child` must take no lock and must not allocate.
pub fn fork(child: impl FnOnce() -> i32) -> io::Result<i32> {
    // SAFETY: the child has its own copy of memory, and never returns from this function.
    match checked(unsafe { syscall!(Sysno::clone, SIGCHLD, 0, 0, 0, 0) })? {
        0 => exit(child()),
        pid => Ok(pid as i32),
    }
}

/// Returns the child's pid in this process, and `None` in the child, which may do anything. The
/// caller must have no other thread that ever holds a lock, but for the allocator's.
pub fn fork_and_return() -> io::Result<Option<i32>> {
    unsafe extern "C" {
        #[link_name = "fork"]
        fn c_fork() -> i32;
    }
    // SAFETY: no lock is held for good in the child, and the C library sets itself up in it.
    match unsafe { c_fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok((pid != 0).then_some(pid)),
    }
}

/// Like [`fork_and_return`], with a child that only does `work`, and exits with 0 if that succeeds.
pub fn fork_to_work(work: &mut dyn FnMut() -> bool) -> io::Result<i32> {
    match fork_and_return()? {
        Some(pid) => Ok(pid),
        None => exit(i32::from(!catch_unwind(AssertUnwindSafe(work)).unwrap_or(false))),
    }
}

/// Like [`fork_and_return`], by way of a child that ends at once and sends no `SIGCHLD`. Returns
/// true in the grandchild.
pub fn fork_twice() -> io::Result<bool> {
    // SAFETY: the child has its own copy of memory, and only forks and exits.
    let child = checked(unsafe { syscall!(Sysno::clone, 0, 0, 0, 0, 0) })?;
    if child == 0 {
        match fork_and_return() {
            Ok(None) => return Ok(true),
            forked => exit(forked.err().and_then(|error| error.raw_os_error()).unwrap_or(0)),
        }
    }
    match wait(child as i32, true)?.map_or(0, |(_, status)| status >> 8) {
        0 => Ok(false),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

fn exit(status: i32) -> ! {
    loop {
        // SAFETY: ending the process touches no memory.
        let _ = unsafe { syscall!(Sysno::exit_group, status) };
    }
}

/// Signals are the main thread's business, so this one starts with all of them blocked.
pub fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mask = block_signals(u64::MAX)?;
    let thread = thread::Builder::new().name(name.into()).spawn(|| {
        // glibc unblocks its own two signals in a new thread.
        let _ = block_signals(u64::MAX);
        work()
    });
    set_signal_mask(mask)?;
    thread
}

/// Strings in the form that `execve` takes, prepared ahead of a [`fork`].
pub struct StringArray {
    _strings: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl StringArray {
    pub fn new(strings: Vec<CString>) -> Self {
        let pointers = strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect();
        Self { _strings: strings, pointers }
    }

    /// This process's own.
    pub fn environment() -> io::Result<Self> {
        let variables = env::vars_os().map(|(name, value)| {
            CString::new([name.as_encoded_bytes(), b"=", value.as_encoded_bytes()].concat())
        });
        Ok(Self::new(variables.collect::<Result<_, _>>()?))
    }
}

/// Returns only on failure.
pub fn execve(path: &CStr, arguments: &StringArray, environment: &StringArray) -> io::Error {
    let (arguments, environment) = (arguments.pointers.as_ptr(), environment.pointers.as_ptr());
    // SAFETY: the kernel only reads these arrays, which are terminated and whose strings are alive.
    let result = unsafe { syscall!(Sysno::execve, path.as_ptr(), arguments, environment) };
    checked(result).err().unwrap_or(io::ErrorKind::Other.into())
}

/// Installs a seccomp filter on the calling thread, leaving speculation mitigations as they are.
pub fn install_filter(program: &[sock_filter]) -> io::Result<()> {
    let program = sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let flags = SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only reads the program, within the length given.
    checked(unsafe { syscall!(Sysno::seccomp, SECCOMP_SET_MODE_FILTER, flags, &raw const program) })
        .map(drop)
}

pub fn signal_thread(tid: i32, signal: u32) -> io::Result<()> {
    // SAFETY: it takes no pointer.
    checked(unsafe { syscall!(Sysno::tkill, tid, signal) }).map(drop)
}

pub fn signal_process(pid: i32, signal: u32) -> io::Result<()> {
    assert!(pid > 0);
    // SAFETY: it takes no pointer.
    checked(unsafe { syscall!(Sysno::kill, pid, signal) }).map(drop)
}

pub fn signal_group(group: i32, signal: u32) -> io::Result<()> {
    assert!(group > 1);
    // SAFETY: it takes no pointer.
    checked(unsafe { syscall!(Sysno::kill, -group, signal) }).map(drop)
}

/// Sends the signal that a `siginfo_t` describes.
pub fn queue_signal(pid: i32, info: &[u8; 128]) -> io::Result<()> {
    // SAFETY: the kernel only reads the one `siginfo_t`.
    checked(unsafe { syscall!(Sysno::rt_sigqueueinfo, pid, info[0], info.as_ptr()) }).map(drop)
}

/// Has a signal act on this process before the call returns, even if it is blocked.
pub fn raise_unblocked(signal: u32) -> io::Result<()> {
    signal_process(std::process::id() as i32, signal)?;
    set_signal_mask(change_signal_mask(SIG_UNBLOCK, 1 << (signal - 1))?).map(drop)
}

/// The next change of state of `tid`, or of any child or tracee of this thread where that is -1.
pub fn wait(tid: i32, block: bool) -> io::Result<Option<(i32, i32)>> {
    let flags = __WALL | __WNOTHREAD | if block { 0 } else { WNOHANG };
    let mut status = 0i32;
    loop {
        // SAFETY: the kernel writes one `int` to `status`.
        match checked(unsafe { syscall!(Sysno::wait4, tid, &raw mut status, flags, 0) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result.map(|tid| (tid != 0).then_some((tid as i32, status))),
        }
    }
}

/// The waits that reap nothing.
#[derive(Clone, Copy)]
pub enum Look {
    /// Finds a stop or a death, and leaves it to be found again.
    Peek,
    TakeStop,
}

/// Like [`wait`], and with a status of the same form.
pub fn look(tid: i32, look: Look, block: bool) -> io::Result<Option<(i32, i32)>> {
    let what = match look {
        Look::Peek => WEXITED | WNOWAIT,
        Look::TakeStop => WSTOPPED,
    };
    let flags = what | __WALL | __WNOTHREAD | if block { 0 } else { WNOHANG };
    let (kind, id) = if tid == -1 { (P_ALL, 0) } else { (P_PID, tid) };
    let mut info = [0i32; 32];
    // SAFETY: the kernel writes one `siginfo_t` of 128 bytes.
    checked(unsafe { syscall!(Sysno::waitid, kind, id, &raw mut info, flags, 0) })?;
    let [_, _, code, _, found, _, status, ..] = info;
    let status = match code as u32 {
        CLD_EXITED => status << 8,
        CLD_KILLED => status,
        CLD_DUMPED => status | 0x80,
        _ => status << 8 | 0x7f,
    };
    Ok((found != 0).then_some((found, status)))
}

/// Blocks these signals in the calling thread, and returns the mask from before.
pub fn block_signals(mask: u64) -> io::Result<u64> {
    change_signal_mask(SIG_BLOCK, mask)
}

pub fn set_signal_mask(mask: u64) -> io::Result<u64> {
    change_signal_mask(SIG_SETMASK, mask)
}

fn change_signal_mask(how: u32, mask: u64) -> io::Result<u64> {
    let mut old = 0u64;
    // SAFETY: the kernel reads `mask` and writes `old`, eight bytes each.
    checked(unsafe { syscall!(Sysno::rt_sigprocmask, how, &raw const mask, &raw mut old, 8) })?;
    Ok(old)
}

/// Takes one of the blocked signals in `mask`, waiting no longer than `timeout` for it.
pub fn take_signal(mask: u64, timeout: Duration) -> Option<[u8; 128]> {
    let timeout = [timeout.as_secs(), timeout.subsec_nanos().into()];
    let mut info = [0u8; 128];
    // SAFETY: the kernel reads `mask` and `timeout`, and writes one `siginfo_t` of 128 bytes.
    let result = unsafe {
        syscall!(Sysno::rt_sigtimedwait, &raw const mask, &raw mut info, &raw const timeout, 8)
    };
    result.is_ok().then_some(info)
}
