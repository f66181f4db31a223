//! Keeps each group of several threads on one core, where a handoff is a plain context switch, and
//! shows the program the affinity that it would have had.
//!
//! A request that fails is no error: it costs speed, or at worst a replay that reports a divergence.

use std::rc::Rc;

use anyhow::Result;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use trace_format::Addr;

use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::tracee::Task;

/// The field of `/proc/PID/stat` that names the core on which a task last ran.
const PROCESSOR_FIELD: usize = 39;

impl Recorder {
    /// Pins all of this thread's group.
    pub fn pin_group(&mut self, thread: &mut Thread) {
        self.clock.hurry();
        if thread.group.core.get().is_none() {
            thread.group.core.set(thread.space.bound_core.get().or(self.least_used_core(thread)));
        }
        thread.follow_group_affinity();
        let members =
            self.threads.values_mut().filter(|other| Rc::ptr_eq(&other.group, &thread.group));
        members.for_each(|member| member.follow_group_affinity());
    }

    fn least_used_core(&self, thread: &Thread) -> Option<usize> {
        let allowed = thread.affinity.or_else(|| sched_getaffinity(pid(thread.task)).ok())?;
        // The kernel has spread separate recordings over the cores already.
        let current = thread.task.stat_field(PROCESSOR_FIELD).ok();
        (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).min_by_key(|core| {
            let groups = self.groups.iter().filter(|group| group.core.get() == Some(*core)).count();
            (groups, current != Some(*core as u64))
        })
    }

    /// After `sched_getaffinity` has written `length` bytes about `target` to `mask`.
    pub fn show_own_affinity(
        &self,
        thread: &Thread,
        target: u64,
        mask: Addr,
        length: usize,
    ) -> Result<()> {
        let target = if names_self(thread, target) {
            Some(thread)
        } else {
            self.threads.get(&Task(target as i32)).map(Box::as_ref)
        };
        if let Some(affinity) = target.and_then(|target| target.affinity) {
            let is_set = |core| core < CpuSet::MAX_CPU && affinity.is_set(core);
            let byte =
                |index: usize| (0..8).map(|bit| u8::from(is_set(index * 8 + bit)) << bit).sum();
            thread.task.write(mask, &(0..length).map(byte).collect::<Vec<u8>>())?;
        }
        Ok(())
    }

    /// After `sched_setaffinity` has changed `target`.
    pub fn note_new_affinity(&mut self, thread: &mut Thread, target: u64) {
        let target = if names_self(thread, target) {
            Some(thread)
        } else {
            self.threads.get_mut(&Task(target as i32)).map(Box::as_mut)
        };
        if let Some(target) = target {
            target.affinity = None;
            target.follow_group_affinity();
        }
    }
}

impl Thread {
    /// Pins it to its address space's or its group's core, or else gives it its own affinity back.
    pub fn follow_group_affinity(&mut self) {
        let real = match self.space.bound_core.get().or(self.group.core.get()) {
            Some(core) => {
                self.affinity = self.affinity.or_else(|| sched_getaffinity(pid(self.task)).ok());
                let mut pinned = CpuSet::new();
                pinned.set(core);
                Some(pinned)
            }
            None => self.affinity.take(),
        };
        if let Some(real) = real {
            let _ = sched_setaffinity(pid(self.task), &real);
        }
    }
}

fn names_self(thread: &Thread, target: u64) -> bool {
    [0, thread.task.0].contains(&(target as i32))
}

fn pid(task: Task) -> Option<Pid> {
    Pid::from_raw(task.0)
}
