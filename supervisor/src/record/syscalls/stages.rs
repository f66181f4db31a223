//! How far a thread's slow call has got.

use trace_format::Registers;

use super::family::Family;
use crate::record::call::{Call, Remainder};

pub struct Syscall {
    pub call: Call,
    pub family: Box<dyn Family>,
    /// How many signals its process had taken when it last entered the kernel.
    pub signals_before: u64,
}

pub enum Stage {
    /// The thread is held for its tracer, which may yet change the call.
    Traced(Box<Call>),
    /// The thread waits to begin it.
    Entered(Box<Syscall>),
    InKernel(Box<Syscall>),
    /// The thread is writing a further piece for it.
    Remainder(Box<Syscall>, Box<Remainder>),
    /// The kernel has left it with these registers, and the thread waits for the baton.
    Returned(Box<Syscall>, Box<Registers>),
    /// It was taken from the fast path before the kernel had it. The thread waits for the baton, to
    /// be put back before it.
    Abandoned(Box<Registers>),
}
