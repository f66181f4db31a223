//! Decides whether an address space may have a twin, and forks it.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use linux_raw_sys::general::{__NR_wait4, __NR_waitid, __WALL, __WCLONE, CLONE_FILES, CLONE_VM};
use syscalls::Sysno;
use trace_format::{PAGE_SIZE, ProcessId};

use super::twin::Twin;
use crate::faults;
use crate::procfs::{Cgroups, ProcDir, has_strict_overcommit};
use crate::record::failure::refusable;
use crate::record::model::{Owner, Process, Thread, Threads};
use crate::record::stats::Counters;
use crate::record::table::Table;
use crate::tracee::{Child, Stopped, Task};

/// From `linux/close_range.h`.
const CLOSE_RANGE_UNSHARE: u64 = 2;

pub struct Twins {
    threads: Rc<Threads>,
    counters: Rc<Counters>,
    filtered: Table<ProcessId, ()>,
    has_subreaper: Cell<bool>,
}

impl Twins {
    pub fn new(threads: Rc<Threads>, counters: Rc<Counters>, starts_as_subreaper: bool) -> Self {
        Self {
            threads,
            counters,
            filtered: Table::default(),
            has_subreaper: starts_as_subreaper.into(),
        }
    }

    /// For a thread that has a seccomp filter which the recorder does not run under too.
    pub fn note_own_filter(&self, thread: &Thread) {
        self.filtered.set(thread.process.id, ());
    }

    pub fn note_subreaper(&self) {
        self.has_subreaper.set(true);
    }

    /// Freezes the private memory of a thread's address space, if that may be done. It
    /// [injects](Stopped::inject) syscalls.
    pub fn make(&self, thread: &Thread, stopped: &mut Stopped) -> io::Result<Option<Twin>> {
        let Some((cgroups, size)) = faults::uncounted(|| self.room_for(thread)) else {
            return Ok(None);
        };
        faults::as_one(|| {
            let flags = CLONE_VM | CLONE_FILES;
            let Ok(pid) = refusable(stopped.inject(Sysno::clone, &[flags.into()]))? else {
                return Ok(None);
            };
            let go_between = Child(Task(pid as i32));
            let twin = fork(go_between.0).and_then(|twin| Twin::new(twin, cgroups, size));
            drop(go_between);
            refusable(stopped.inject(Sysno::wait4, &[pid, 0, __WALL.into()]))?.ok();
            Ok(twin.ok().inspect(|_| self.counters.count_twin()))
        })
    }

    /// The cgroups that a twin would be in and the bytes that it may come to take, if it is allowed.
    fn room_for(&self, thread: &Thread) -> Option<(Cgroups, u64)> {
        let process = thread.task().proc();
        let is_ours = |kind| process.namespace(kind) == ProcDir::own().namespace("pid");
        let could_see_go_between =
            |other: &Thread| other.process == thread.process && waits_for_clones(other);
        if self.has_subreaper.get()
            || self.filtered.get(thread.process.id).is_some()
            || !(is_ours("pid") && is_ours("pid_for_children"))
            || process.is_init().ok()?
            || self.threads.find(could_see_go_between).is_some()
            // The twin's share would be missing from what the program may map.
            || has_strict_overcommit()
        {
            return None;
        }
        let size = process.private_resident_pages().ok()? * PAGE_SIZE;
        let cgroups = Cgroups::of(process).ok()?;
        Twin::fits(&cgroups, size).then_some((cgroups, size))
    }
}

impl Owner for Twins {
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        self.filtered.copy(parent.process.id, child.process.id);
        Ok(())
    }

    fn forget(&self, _: &Thread) {}

    fn forget_process(&self, process: Process) {
        self.filtered.remove(process.id);
    }
}

/// Whether it is in a wait that would report a child which has no exit signal.
fn waits_for_clones(thread: &Thread) -> bool {
    thread.call_in_kernel().is_some_and(|call| {
        let options =
            [(__NR_wait4, 2), (__NR_waitid, 3)].into_iter().find(|it| it.0 == call.number);
        options.is_some_and(|(_, at)| call.args[at] as u32 & (__WALL | __WCLONE) != 0)
    })
}

fn fork(go_between: Task) -> io::Result<Child> {
    let mut stopped = first_stop(go_between)?;
    stopped.skip_exit_stop()?;
    // This gives it an empty table without closing anything, which would drop the program's locks.
    stopped.inject(Sysno::close_range, &[0, u32::MAX.into(), CLOSE_RANGE_UNSHARE])?;
    let twin = Child(Task(stopped.inject(Sysno::clone, &[0])? as i32));
    first_stop(twin.0)?;
    Ok(twin)
}

fn first_stop(task: Task) -> io::Result<Stopped> {
    Ok(task.wait()?.stopped()?.0)
}
