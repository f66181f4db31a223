//! Recording on a production host, and debugging somewhere else.

mod afterwards;
pub mod container;
mod cpus;
mod faults;
mod fuzz;
mod injection;
mod kernels;
mod managing;
mod packing;
mod stored;

use std::fs;
use std::process::Command;

use syscalls::Sysno;

use crate::harness::{Finished, Run, Sandbox};

/// An option for `guests/confine.c` that fails a call whatever its arguments.
pub fn refusal(call: Sysno, errno: u32) -> String {
    refusal_if(call, errno, 0, 0, 0)
}

fn refusal_if(call: Sysno, errno: u32, argument: u32, mask: u32, value: u32) -> String {
    format!("refuse={},{errno},{argument},{mask},{value}", call.id())
}

/// The sandbox must have the guest `confine`.
pub fn confined(sandbox: &Sandbox, options: &[String], words: &[&str]) -> Command {
    let mut command = sandbox.command("./confine");
    command.args(options).arg("--").args(words);
    command
}

pub fn edit(sandbox: &Sandbox, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(sandbox.path(name)).unwrap();
    change(&mut bytes);
    sandbox.write(name, bytes);
}

pub fn replay(sandbox: &Sandbox, trace: &str) -> Finished {
    sandbox.backspin(&["replay", "-a", trace]).run()
}

pub fn info(sandbox: &Sandbox, trace: &str) -> serde_json::Value {
    serde_json::from_str(&sandbox.backspin(&["traceinfo", trace]).run().stdout).unwrap()
}
