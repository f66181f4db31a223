//! End-to-end tests: the real binary, on the real kernel, run by an ordinary user.

#[macro_use]
extern crate test_runner;

use test_runner::main;

mod harness;

mod arenas;
mod attach;
mod bad_traces;
mod checks;
mod command_line;
mod cores;
mod counter;
mod crowds;
mod debug_info;
mod deployment;
mod exactness;
mod explain;
mod fast_path;
mod files;
mod gdb;
mod generated;
mod grep;
mod guests;
mod hunting;
mod interfaces;
mod isolation;
mod kernel;
mod lanes;
mod moments;
mod pauses;
mod points;
mod programs;
mod rings;
mod seccomp;
mod shape;
mod signals;
mod snapshots;
mod stand_in;
mod storage;
mod timeline;
mod unnoticed;
