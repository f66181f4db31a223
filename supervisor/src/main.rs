//! Backspin: a record-and-replay debugger for Linux x86-64.
#![cfg_attr(not(test), no_main)]

#[cfg(test)]
#[macro_use]
extern crate test_runner;

mod cli;
mod counter;
mod cpu;
mod debug_info;
mod debugger;
mod executor;
mod gdb;
mod points;
mod procfs;
mod progress;
mod record;
mod replay;
mod rewrite;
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
