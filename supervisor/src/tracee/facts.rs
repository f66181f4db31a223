//! The facts from `/proc` that are most often asked of a task. [`ProcDir`] has the rest.

use std::{fmt, io};

use super::task::Task;
use crate::procfs::ProcDir;

impl From<Task> for ProcDir {
    fn from(task: Task) -> Self {
        Self(task.0)
    }
}

impl Task {
    pub fn proc(self) -> ProcDir {
        self.into()
    }

    pub fn proc_path(self, name: impl fmt::Display) -> String {
        self.proc().path(name)
    }

    pub fn stat_field(self, number: usize) -> io::Result<u64> {
        self.proc().stat_field(number)
    }

    /// The id of its process's real parent.
    pub fn parent(self) -> io::Result<i32> {
        const PARENT_FIELD: usize = 4;
        Ok(self.stat_field(PARENT_FIELD)? as i32)
    }

    pub fn is_zombie(self) -> bool {
        self.proc().is_zombie()
    }

    pub fn private_resident_pages(self) -> io::Result<u64> {
        self.proc().private_resident_pages()
    }

    pub fn status_masks<const N: usize>(self, names: [&str; N]) -> io::Result<[u64; N]> {
        self.proc().status_masks(names)
    }

    pub fn has_capability(self, capability: u32) -> io::Result<bool> {
        Ok(self.status_masks(["CapEff"])?[0] & 1 << capability != 0)
    }

    pub fn soft_limit(self, resource: u32) -> io::Result<u64> {
        Ok(self.proc().limits(resource)?[0])
    }

    pub fn tid_in_own_namespace(self) -> io::Result<u32> {
        self.proc().tid_in_own_namespace()
    }

    pub fn children(self) -> io::Result<Vec<Self>> {
        Ok(self.proc().children()?.into_iter().map(Self).collect())
    }
}
