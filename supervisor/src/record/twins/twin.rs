//! One twin, and the thread that ends it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{fs, io, mem};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use crate::procfs::Cgroups;
use crate::sys::process::spawn_without_signals;
use crate::tracee::{Child, Memory, Task};

/// More than a program can take between two looks, and while the twin dies.
const LEAST_SPARE_MEMORY: u64 = 64 << 20;
/// What the program may start between two looks.
const LEAST_SPARE_TASKS: u64 = 8;
const LOOK_INTERVAL: Duration = Duration::from_millis(4);
/// A page table takes this fraction of what it maps.
const BYTES_PER_TABLE_BYTE: u64 = 512;

/// The bytes that all living twins may yet come to take.
static PROMISED: AtomicU64 = AtomicU64::new(0);

struct Promise(u64);

impl Promise {
    fn new(bytes: u64) -> Self {
        PROMISED.fetch_add(bytes, Relaxed);
        Self(bytes)
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0, Relaxed);
    }
}

/// Any thread may read it, or end it by dropping it. The recorder's main loop reaps it.
///
/// It lacks what is marked `MADV_DONTFORK` or `MADV_WIPEONFORK`, and its shared mappings go on
/// changing. Reads come up short once it has been killed, which can happen at any time.
pub struct Twin {
    task: Task,
    memory: Memory,
    /// Dropping this has the watcher kill it.
    _lease: Sender<()>,
}

impl Twin {
    /// Whether there is room for the twin of a process that has `size` bytes of its own.
    pub(super) fn fits(cgroups: &Cgroups, size: u64) -> bool {
        let copy = size + size / BYTES_PER_TABLE_BYTE;
        cgroups.spare_memory() >= PROMISED.load(Relaxed) + copy + 2 * LEAST_SPARE_MEMORY
            && cgroups.spare_tasks() >= 2 * LEAST_SPARE_TASKS
    }

    pub(super) fn new(child: Child, cgroups: Cgroups, size: u64) -> io::Result<Self> {
        let task = child.0;
        let pid = Pid::from_raw(task.0).ok_or(io::ErrorKind::InvalidInput)?;
        let (process, memory) = (pidfd_open(pid, PidfdFlags::empty())?, Memory::open(task)?);
        // Should memory run out between two looks, the kernel takes the twin first.
        let _ = fs::write(task.proc_path("oom_score_adj"), "1000");
        // Its death takes a while, and need not do so on the program's core.
        let _ = sched_getaffinity(None).and_then(|all| sched_setaffinity(Some(pid), &all));
        let ((lease, dropped), promise) = (mpsc::channel(), Promise::new(size));
        spawn_without_signals("twin-watcher", move || {
            while dropped.recv_timeout(LOOK_INTERVAL) == Err(RecvTimeoutError::Timeout)
                && cgroups.spare_memory() >= LEAST_SPARE_MEMORY
                && cgroups.spare_tasks() >= LEAST_SPARE_TASKS
            {}
            let _ = pidfd_send_signal(process, Signal::KILL);
            drop(promise);
        })?;
        mem::forget(child);
        Ok(Self { task, memory, _lease: lease })
    }

    /// For its files in `/proc`. The id may be another process's once the twin has been killed, so
    /// check with [`Self::is_alive`] after opening one.
    pub fn task(&self) -> Task {
        self.task
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Whether all reads so far have found it whole.
    pub fn is_alive(&self) -> bool {
        self.memory.peek(rrpage::layout::IMAGE.start, &mut [0]) != 0
    }
}
