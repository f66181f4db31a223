//! Chooses the back end.

use std::cell::Cell;
use std::io;
use std::sync::LazyLock;

use rustix::io::Errno;
use rustix::thread::{SecureComputingMode, secure_computing_mode};

use super::backend::Backend;
use super::dispatch::Dispatch;
use super::filter::Filter;
use super::syscall_stops::SyscallStops;
use crate::record::failure::refusable;
use crate::record::model::{Halted, SlowPath};

pub fn has_inherited_filter() -> bool {
    static FILTERED: LazyLock<bool> =
        LazyLock::new(|| !matches!(secure_computing_mode(), Ok(SecureComputingMode::Disabled)));
    *FILTERED
}

pub struct Trapping {
    backend: Cell<&'static dyn Backend>,
    has_fast_path: bool,
}

impl Trapping {
    pub fn for_launched_program(has_fast_path: bool) -> Self {
        let backend: &dyn Backend = if has_inherited_filter() { &Dispatch } else { &Filter };
        Self { backend: Cell::new(backend), has_fast_path }
    }

    pub fn backend(&self) -> &'static dyn Backend {
        self.backend.get()
    }

    /// For each new thread, and after `exec`. Only the first try shows whether the kernel has dispatch.
    pub fn arm(&self, halted: &mut Halted) -> io::Result<()> {
        halted.thread().set_slow_path(SlowPath::Always, !self.has_fast_path);
        match refusable(self.backend().arm(halted))? {
            Err(Errno::INVAL | Errno::NOSYS | Errno::PERM) => {
                self.backend.set(&SyscallStops);
                self.backend().arm(halted)
            }
            outcome => Ok(outcome?),
        }
    }
}
