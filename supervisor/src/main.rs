//! Backspin: a record-and-replay debugger for Linux x86-64.

mod sys;

mod trace;
mod tracee;

fn main() {}
