//! A process that shares this one's memory and descriptors, and acts if this one is killed.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use linux_raw_sys::general::{
    CLONE_FILES, CLONE_VFORK, CLONE_VM, F_SETFL, F_SETOWN, F_SETSIG, FASYNC, SIGKILL,
};
use linux_raw_sys::ptrace::{PTRACE_EVENT_EXIT, PTRACE_O_TRACEEXIT};
use rustix::process::{PTracer, getpid, set_ptracer};
use syscalls::{Sysno, syscall};

use super::ptrace::{self, Command};
use super::{checked, process};

const STACK: usize = 1 << 20;

type Work = Box<dyn FnOnce() -> i32 + Send>;

/// Dropping it ends the process.
pub struct Standby {
    pid: i32,
    /// The thread that has made the process, and lends it its name and its thread-local storage.
    lender: Option<JoinHandle<()>>,
}

impl Standby {
    /// The standby traces the calling thread, and so can hold it in its exit stop. It then calls `act` with a
    /// function that lets the thread die, and exits with the result. `act` gets `state` if `is_idle` was set,
    /// which the caller may have it be only while it neither changes nor has borrowed any of that.
    pub fn start<T: 'static>(
        state: T,
        is_idle: Arc<AtomicBool>,
        act: impl FnOnce(Option<&T>, &dyn Fn()) -> i32 + Send + 'static,
    ) -> io::Result<Self> {
        let (state, watched) = (Box::into_raw(Box::new(state)) as usize, rustix::thread::gettid());
        let (watched, (report, started)) = (watched.as_raw_pid(), mpsc::channel());
        // Under Yama, this lets a descendant trace it.
        let _ = set_ptracer(PTracer::ProcessID(getpid()));
        let work = move || {
            let seized = ptrace::command(Command::Seize, watched, 0, PTRACE_O_TRACEEXIT as usize);
            let _ = report.send(seized.is_ok().then(|| getpid().as_raw_pid()));
            if seized.is_err() || await_exit_stop(watched).is_none() {
                return 1;
            }
            // SAFETY: the box is never freed. Only the watched thread could reach what it holds, and that
            // thread has left it alone for good.
            let state = is_idle.load(SeqCst).then(|| unsafe { &*(state as *const T) });
            act(state, &|| drop(ptrace::command(Command::Detach, watched, 0, 0)))
        };
        let work: Work = Box::new(work);
        let lender = process::spawn_without_signals("bs-standby", || run_as_process(work))?;
        let pid = started.recv().ok().flatten().ok_or(io::ErrorKind::PermissionDenied)?;
        Ok(Self { pid, lender: Some(lender) })
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        if let Some(lender) = self.lender.take().filter(|it| !it.is_finished()) {
            let _ = process::signal_process(self.pid, SIGKILL);
            let _ = lender.join();
        }
    }
}

fn await_exit_stop(tid: i32) -> Option<()> {
    loop {
        let (_, status) = process::wait(tid, true).ok()?.filter(|it| it.1 & 0xff == 0x7f)?;
        let signal = match (status >> 16) as u32 {
            PTRACE_EVENT_EXIT => return Some(()),
            0 => (status >> 8) as usize,
            // A stopped tracer would hold the program up, so it is continued.
            _ => 0,
        };
        let _ = ptrace::command(Command::Continue, tid, 0, signal);
    }
}

/// Returns once the process has ended.
fn run_as_process(work: Work) {
    unsafe extern "C" {
        fn clone(
            body: extern "C" fn(*mut c_void) -> i32,
            stack: *mut u128,
            flags: u32,
            argument: *mut c_void,
            ...
        ) -> i32;
    }
    extern "C" fn body(work: *mut c_void) -> i32 {
        // SAFETY: this is the argument below, whose owner sleeps until this process ends.
        unsafe { &mut *work.cast::<Option<Work>>() }.take().map_or(1, |work| work())
    }
    let (mut work, mut stack) = (Some(work), vec![0u128; STACK / size_of::<u128>()]);
    let (top, flags) = (stack.as_mut_ptr_range().end, CLONE_VM | CLONE_FILES | CLONE_VFORK);
    // SAFETY: the child has a stack of its own, and this thread's thread-local storage to itself, since this
    // thread sleeps meanwhile. If this thread is killed, all of that stays mapped.
    let pid = unsafe { clone(body, top, flags, (&raw mut work).cast()) };
    if pid > 0 {
        let _ = process::wait(pid, true);
    }
}

/// Has the kernel kill a process once the other end of a socket is closed. The id zero calls that off.
pub fn kill_at_hangup(socket: BorrowedFd, pid: i32) -> io::Result<()> {
    for (command, value) in [(F_SETOWN, pid as u32), (F_SETSIG, SIGKILL), (F_SETFL, FASYNC)] {
        // SAFETY: these commands take a number.
        checked(unsafe { syscall!(Sysno::fcntl, socket.as_raw_fd(), command, value) })?;
    }
    Ok(())
}

/// Ends this process after so many seconds.
pub fn limit_life(seconds: u32) {
    // SAFETY: it takes no pointer.
    let _ = unsafe { syscall!(Sysno::alarm, seconds) };
    let _ = process::set_signal_mask(!(1 << (linux_raw_sys::general::SIGALRM - 1)));
}
