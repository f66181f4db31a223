//! Checks the syscall table: against the real kernel, against itself, and against its manual.

mod calls;
mod edges;
mod harness;
mod manual;
mod raw;
mod rows;
mod sockets;
