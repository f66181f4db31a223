//! Checks the syscall table: against the real kernel, against itself, and against its manual.

#[macro_use]
extern crate test_runner;

use test_runner::main;

mod calls;
mod edges;
mod harness;
mod manual;
mod raw;
mod rows;
mod sockets;
