//! The kernel task that holds an address space and plays all its threads.

use std::cell::{Ref, RefCell};
use std::io;

use anyhow::{Context, Result, bail};
use linux_raw_sys::general::{CLONE_PARENT, SIGCHLD};
use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON};
use rrpage::layout::{IMAGE, PRIVATE, RESERVED, RR_PAGE};
use rrpage::replay::{MEMORY, SOCKET};
use rustix::process::{self as own, Resource, Rlimit};
use rustix::thread::{SecureComputingMode, secure_computing_mode};
use syscalls::Sysno;
use trace_format::Addr;

use super::channel::Channel;
use super::thread::ReplayedThread;
use crate::sys::{blank, process};
use crate::tracee::{Child, Memory, Resume, Signal, Stop, Stopped, Task, Waited, image, maps};

const _: () = assert!(SOCKET == 0, "the blank task keeps its socket as stdin");

/// Where the kernel's own half of the address space starts, with the vsyscall page in it.
pub const KERNEL_SPACE: Addr = Addr(1 << 63);

/// Between uses it is stopped, and its registers mean nothing. Dropping it ends the task.
pub struct HostTask {
    child: Child,
    /// A host that checkpoints share runs only to copy itself, which leaves it as it was.
    stopped: RefCell<Stopped>,
    memory: Memory,
}

/// A container's filter outranks replay's own, so a call that it refuses would make no stop. Syscall
/// user dispatch, which Linux has from 5.11 on, turns the program's calls into `SIGSYS` before that.
fn catch_refused_calls(task: &mut Stopped) {
    if !matches!(secure_computing_mode(), Ok(SecureComputingMode::Disabled)) {
        let (option, on) = (PR_SET_SYSCALL_USER_DISPATCH.into(), PR_SYS_DISPATCH_ON.into());
        let _ = task.inject(Sysno::prctl, &[option, on, IMAGE.start.0, IMAGE.length]);
    }
}

impl HostTask {
    /// A task that has only `rrpage` in its memory, and only the channel among its descriptors.
    pub fn blank(channel: &Channel) -> Result<Self> {
        let filter = seccomp_filter::replay(RR_PAGE.start.0);
        let descriptors = own::getrlimit(Resource::Nofile).current.unwrap_or(1 << 20) as u32;
        let supervisor = own::getpid();
        let pid = process::fork(|| {
            let prepare = || {
                own::set_parent_process_death_signal(Some(own::Signal::KILL))?;
                if own::getppid() != Some(supervisor) {
                    return Err(io::ErrorKind::Other.into());
                }
                // The terminal's signals go to the foreground process group.
                own::setpgid(None, None)?;
                process::set_signal_mask(!Signal::FAULTS)?;
                own::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
                blank::map_code(IMAGE, image::BYTES)?;
                blank::map_data(MEMORY)?;
                blank::unregister_rseq();
                blank::make_rdtsc_fault()?;
                rustix::thread::set_no_new_privs(true)?;
                rustix::stdio::dup2_stdin(&channel.receiver)?;
                blank::close_all_but_stdin(descriptors);
                // Waits until it is traced, which the next syscall under the filter depends on.
                rustix::io::read(rustix::stdio::stdin(), &mut [0])?;
                process::install_filter(&filter)?;
                rustix::thread::sched_yield();
                Ok(())
            };
            prepare().err().and_then(|error: io::Error| error.raw_os_error()).unwrap_or(0)
        });
        let child = Child(Task(pid.context("cannot start a process to replay in")?));
        let task = Task::seize(child.0.0, 0).context(
            "cannot trace the replay's own process; allow ptrace (kernel.yama.ptrace_scope at \
             most 1, and in a container a seccomp profile that permits it), and do not run \
             Backspin under another tracer",
        )?;
        channel.wake()?;
        let mut stopped = loop {
            match task.wait()? {
                Waited::Stopped(stopped, Stop::Seccomp) => break stopped,
                Waited::Dead(status) => bail!(
                    "cannot prepare a process to replay in: {}; replay needs seccomp filters",
                    io::Error::from_raw_os_error(status >> 8)
                ),
                Waited::Stopped(stopped, _) => stopped.resume(Resume::Continue)?,
            }
        };
        for mapping in maps::read(task)? {
            let range = mapping.range;
            if !range.overlaps(RESERVED) && range.start < KERNEL_SPACE {
                match stopped.inject(Sysno::munmap, &[range.start.0, range.length]) {
                    // Some kernels seal the vDSO. The program never learns where it is.
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                    result => drop(result?),
                }
            }
        }
        Ok(Self { memory: Memory::open(task)?, stopped: stopped.into(), child })
    }

    pub fn task(&self) -> Task {
        self.child.0
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn stopped(&self) -> Ref<'_, Stopped> {
        self.stopped.borrow()
    }

    /// What running the task takes.
    pub fn parts(&mut self) -> (&mut Stopped, &Memory) {
        (self.stopped.get_mut(), &self.memory)
    }

    /// Makes a copy, which is the supervisor's own child, so that the two can end in any order.
    pub fn fork(&self) -> Result<Self> {
        let pid = self
            .stopped
            .borrow_mut()
            .inject(Sysno::clone, &[(CLONE_PARENT | SIGCHLD).into()])
            .context(
                "cannot copy a replayed process; free some memory, or raise the limit on processes",
            )?;
        let child = Child(Task(pid as i32));
        let (mut stopped, _) = child.0.wait()?.stopped()?;
        catch_refused_calls(&mut stopped);
        // The limit makes the kernel send `SIGXCPU` after each second of CPU time, for the watchdog.
        stopped.set_signal_mask(!(Signal::FAULTS | Signal::SIGXCPU.bit()))?;
        let limit = Rlimit { current: Some(1), ..own::getrlimit(Resource::Cpu) };
        let _ = own::prlimit(own::Pid::from_raw(child.0.0), Resource::Cpu, limit);
        Ok(Self { memory: Memory::open(child.0)?, stopped: stopped.into(), child })
    }

    /// Readies the task to run as `thread`, outside any batch.
    pub fn load(&self, thread: &ReplayedThread) -> io::Result<()> {
        self.task().write(PRIVATE.start, &image::REPLAY_HALT.0.to_ne_bytes())?;
        self.stopped().set_registers(&thread.registers.normalized())?;
        self.stopped().set_extended_state(&thread.extended)
    }

    /// The inverse of [`Self::load`].
    pub fn save(&self, thread: &mut ReplayedThread) -> io::Result<()> {
        thread.registers = self.stopped().registers()?.normalized();
        thread.extended = self.stopped().extended_state()?.into();
        Ok(())
    }
}
