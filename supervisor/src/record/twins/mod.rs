//! A *twin* is a stopped copy-on-write copy of an address space. Another thread can read it at leisure
//! while the program runs on, so the program waits only for a `fork`.
//!
//! The program must not notice it. A go-between that shares the program's memory forks the twin, and
//! is killed and reaped before the program runs again. So the twin is no child of the program's. It
//! holds no descriptor, runs none of the program's code, and dies with the tracer.
//!
//! A twin can come to double the program's memory. It is made only where the machine and the cgroups
//! have room for a full copy and more tasks, and it is killed as soon as that room runs short. There
//! is none for a process with a seccomp filter of its own, which may forbid a `fork`, and none where a
//! recorded process would inherit the orphan: a subreaper, or the first of a PID namespace.

mod maker;
mod twin;

pub use maker::Twins;
pub use twin::Twin;
