//! Backspin: a record-and-replay debugger for Linux x86-64.
//!
//! Without the cargo feature `replay`, it is a small recorder for production hosts.
#![cfg_attr(not(test), no_main)]
// The modules that both builds share have items that only replay uses. The full build finds what is dead.
#![cfg_attr(not(feature = "replay"), allow(dead_code, unused_imports))]

#[cfg(test)]
#[macro_use]
extern crate test_runner;

mod cli;
mod counter;
mod cpu;
#[cfg(feature = "replay")]
mod debug_info;
#[cfg(feature = "replay")]
mod debugger;
#[cfg(feature = "replay")]
mod executor;
#[cfg(feature = "replay")]
mod explain;
mod faults;
#[cfg(feature = "replay")]
mod gdb;
mod points;
mod procfs;
mod progress;
mod record;
#[cfg(feature = "replay")]
mod replay;
mod rewrite;
mod spans;
mod sys;
mod trace;
mod tracee;
mod units;

#[cfg(test)]
use test_runner::main;

/// The C entry point. Rust's own would ignore `SIGPIPE` and reopen closed standard streams, and the
/// recorded program must inherit exactly what Backspin did.
#[allow(unsafe_code, reason = "`no_main` leaves no other symbol of this name")]
#[cfg_attr(not(test), unsafe(export_name = "main"))]
#[cfg_attr(test, allow(dead_code, reason = "the test runner has the entry point"))]
extern "C" fn start() -> std::ffi::c_int {
    std::process::exit(cli::run(std::env::args_os().collect()).into())
}
