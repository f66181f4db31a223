//! Room for the outputs of calls that are too large for a thread's own scratch space.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use linux_raw_sys::general::{
    MADV_DONTFORK, MADV_REMOVE, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_SHARED, PROT_READ,
    PROT_WRITE,
};
use rrpage::layout::LARGE_SCRATCH;
use syscalls::Sysno;
use trace_format::{PAGE_SIZE, Span};

use crate::record::failure::refusable;
use crate::tracee::Stopped;

/// The parts of [`LARGE_SCRATCH`] that one address space has mapped.
#[derive(Default)]
pub struct LargeScratch(Rc<RefCell<Parts>>);

#[derive(Default)]
struct Parts {
    used: u64,
    free: Vec<Span>,
}

/// A part that a call is using, after which nothing is mapped. It is free again once this is dropped.
pub struct Lease(Span, Rc<RefCell<Parts>>);

impl LargeScratch {
    /// Erases what earlier calls have left.
    pub fn wipe(&self, stopped: &mut Stopped) -> io::Result<()> {
        let remove = |it: &Span| {
            stopped.inject(Sysno::madvise, &[it.start.0, it.length, MADV_REMOVE.into()]).map(drop)
        };
        self.0.borrow().free.iter().try_for_each(remove)
    }

    pub(super) fn lease(&self, stopped: &mut Stopped, length: u64) -> io::Result<Option<Lease>> {
        let parts = &mut *self.0.borrow_mut();
        if let Some(index) = parts.free.iter().position(|span| span.length >= length) {
            return Ok(Some(Lease(parts.free.swap_remove(index), self.0.clone())));
        }
        let length = length.max(PAGE_SIZE).checked_next_power_of_two().unwrap_or(u64::MAX);
        let span = Span { start: LARGE_SCRATCH.start + parts.used, length };
        if span.end() > LARGE_SCRATCH.end() {
            return Ok(None);
        }
        // Private memory would count against `RLIMIT_DATA`.
        let flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
        let args = [span.start.0, length, (PROT_READ | PROT_WRITE).into(), flags.into()];
        if refusable(stopped.inject(Sysno::mmap, &args))?.is_err() {
            return Ok(None);
        }
        stopped.inject(Sysno::madvise, &[span.start.0, length, MADV_DONTFORK.into()])?;
        parts.used += length + PAGE_SIZE;
        Ok(Some(Lease(span, self.0.clone())))
    }
}

impl Lease {
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.1.borrow_mut().free.push(self.0);
    }
}
