//! Real debuggers on real recordings.

mod catching;
mod clients;
mod commands;
mod connecting;
mod inspecting;
mod jumping;
mod moving;
mod programs;
mod symbols;
mod traps;
mod wandering;

use std::process::Command;

use crate::harness::{Run, Sandbox};

/// Records `guests/NAME.c`, built without optimisation.
fn recorded(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest(name, &["-O0"]);
    let recording = sandbox.record(&[], &[&format!("./{name}")]);
    assert!(recording.stderr.is_empty(), "{recording}");
    sandbox
}

/// Replays the latest trace under gdb, with stderr joined to stdout.
fn gdb_command(sandbox: &Sandbox, options: &[&str], commands: &[&str]) -> Command {
    let mut command = sandbox.command("sh");
    command.args(["-c", r#"exec backspin replay "$@" 2>&1"#, "sh"]).args(options);
    command.args(["--", "-batch"]).args(commands.iter().flat_map(|command| ["-ex", command]));
    command
}

/// Each step is a command, then what it must print, in order; `!` marks what it must not.
#[track_caller]
pub fn debug(sandbox: &Sandbox, steps: &[&[&str]]) -> Vec<String> {
    debug_with(sandbox, &[], steps)
}

#[track_caller]
pub fn debug_with(sandbox: &Sandbox, options: &[&str], steps: &[&[&str]]) -> Vec<String> {
    const PROMPT: &str = "(next command)";
    let echo = format!(r"echo {PROMPT}\n");
    let commands: Vec<_> = steps.iter().flat_map(|step| [&echo, step[0]]).chain([&*echo]).collect();
    let session = gdb_command(sandbox, options, &commands).run().succeeds();
    let transcript = &session.stdout;
    let outputs: Vec<String> =
        transcript.split(PROMPT).skip(1).map(|it| it.trim().into()).collect();
    assert!(
        outputs.len() == steps.len() + 1
            && !transcript.contains("internal-error")
            && !transcript.contains("while parsing"),
        "{session}"
    );
    for (step, output) in steps.iter().zip(&outputs) {
        let mut rest = output.as_str();
        for expected in &step[1..] {
            let is_met = match expected.strip_prefix('!') {
                Some(unwanted) => !output.contains(unwanted),
                None => rest.split_once(expected).map(|(_, after)| rest = after).is_some(),
            };
            assert!(
                is_met,
                "{:?} printed {output:?}, not {expected:?}, in:\n{transcript}",
                step[0]
            );
        }
    }
    outputs
}
