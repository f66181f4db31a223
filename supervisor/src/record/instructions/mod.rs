//! Instructions whose results are inputs: `rdtsc`, `rdtscp`, `cpuid`, `xgetbv`, `rdrand` and a few more.
//!
//! Each is made to fault, and the recorder runs it for the thread and logs the result. Each that is found
//! in a mapped file is replaced with a trap. In an address space that may hold other code, the CPU is asked
//! to trap every `rdtsc` and `cpuid`. That slows down context switches and reading the clock, so other
//! spaces go without. Where the CPU cannot trap it, such a `cpuid` answers for the core that it runs on.
//! The space then stays on one core, and the trace says which.
//!
//! An `rdtsc` that keeps trapping is rerouted through `rrpage`, as a syscall is.

mod emulate;
mod trapped;

pub use emulate::{emulate, emulate_other};
pub use trapped::{Instructions, instruction_at};
