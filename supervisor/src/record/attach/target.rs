//! What the user wants attached to, and whether that can be done.

use std::fmt::Display;

use super::examination;
use super::seizure::Seizure;
use crate::procfs::{self, ProcDir};
use crate::tracee::{Task, unfiltered};

#[derive(clap::Args)]
#[group(skip)]
pub struct Target {
    /// The running process to attach to, with the children that it starts from then on
    #[arg(short, long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Take its present descendants too
    #[arg(long, requires = "pid")]
    tree: bool,
    /// Attach even if its seccomp filters cannot be read; one that forbids Backspin's calls may kill it
    #[arg(long, requires = "pid")]
    trust_filters: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot attach to process {pid}: {cause}; {remedy}")]
pub struct Refusal {
    pub pid: i32,
    pub cause: String,
    pub remedy: String,
}

impl Refusal {
    pub(super) fn new(pid: i32, cause: impl Display, remedy: impl Display) -> Self {
        Self { pid, cause: cause.to_string(), remedy: remedy.to_string() }
    }

    pub(super) fn gone(pid: i32) -> Self {
        Self::new(
            pid,
            "there is no such process, or it has ended",
            "check the id, as this PID namespace has it",
        )
    }
}

impl Target {
    /// The process's id, if the user has named it or one of its threads.
    pub fn pid(&self) -> Option<i32> {
        self.pid.map(|id| ProcDir(id).thread_group().unwrap_or(id))
    }

    /// One of its threads that has not exited.
    pub fn living_thread(&self) -> Result<Task, Refusal> {
        let pid = self.root();
        ProcDir(pid).living_threads().first().map(|it| Task(it.0)).ok_or_else(|| Refusal::gone(pid))
    }

    /// Finds out whether an attach would work, and changes nothing. Returns the processes that it would take.
    pub fn examine(&self) -> Result<Vec<i32>, Refusal> {
        unfiltered::choose();
        self.living_thread()?;
        let mut family = vec![self.root()];
        let mut next = 0;
        while let Some(pid) = family.get(next) {
            (family, next) = ([family.clone(), self.children_of(*pid)].concat(), next + 1);
        }
        for pid in &family {
            let verdict = examination::from_outside(*pid, self.trust_filters).and_then(|()| {
                Seizure::of_calm_threads(*pid)?.examine(self.trust_filters).map(drop)
            });
            // A descendant may be ending, and loses its memory before it is a zombie.
            let has_memory = |thread: &ProcDir| thread.status_word("VmSize").is_ok();
            if *pid == self.root() || ProcDir(*pid).living_threads().iter().any(has_memory) {
                verdict?;
            }
        }
        examination::of_sharing(&family, &mut procfs::processes(), self.tree)?;
        examination::of_address_spaces(&family).map(|()| family)
    }

    /// For a process that stands still: refuses it for a child that was born since it was examined.
    pub(super) fn check_children(&self, pid: i32) -> Result<(), Refusal> {
        let mut left_out =
            (!self.tree).then(|| examination::children_of(pid)).into_iter().flatten().map(ProcDir);
        examination::of_sharing(&[pid], &mut left_out, false)
    }

    pub(super) fn root(&self) -> i32 {
        self.pid().unwrap_or_default()
    }

    pub(super) fn trusts_filters(&self) -> bool {
        self.trust_filters
    }

    /// The children of a process that are to be taken with it. Backspin may be among its descendants.
    pub(super) fn children_of(&self, pid: i32) -> Vec<i32> {
        let children = self.tree.then(|| examination::children_of(pid)).into_iter().flatten();
        children
            .filter(|it| {
                !examination::is_backspin(*it) && !ProcDir(*it).living_threads().is_empty()
            })
            .collect()
    }
}
