//! A real gdb on a replay, given one command at a time.

use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use backspin_bench::process::command_in;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};

const TIME_LIMIT: Timespec = Timespec { tv_sec: 600, tv_nsec: 0 };
const END_OF_REPLY: &str = "(end of reply)";

pub struct Gdb {
    replay: Child,
    output: PipeReader,
}

impl Gdb {
    /// On the latest trace in `home`.
    pub fn start(backspin: &Path, home: &Path) -> Result<Self> {
        let (output, writer) = io::pipe()?;
        let mut command = command_in(home, backspin);
        command.args(["replay", "--", "-ex", "set confirm off"]).process_group(0);
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let mut gdb = Self { replay: command.spawn()?, output };
        drop(command);
        gdb.time("when", "event")?;
        Ok(gdb)
    }

    /// The seconds that a command takes. It must print `expected`.
    pub fn time(&mut self, command: &str, expected: &str) -> Result<f64> {
        let input = self.replay.stdin.as_mut().context("gdb has no stdin")?;
        let (began, mut reply) = (Instant::now(), String::new());
        input.write_all(format!("{command}\necho {END_OF_REPLY}\\n\n").as_bytes())?;
        while !reply.contains(END_OF_REPLY) {
            let ready = poll(&mut [PollFd::new(&self.output, PollFlags::IN)], Some(&TIME_LIMIT))?;
            ensure!(ready > 0, "`{command}` ran out of time");
            let mut bytes = [0; 4096];
            let length = self.output.read(&mut bytes)?;
            ensure!(length > 0, "gdb ended during `{command}`:\n{reply}");
            reply += &String::from_utf8_lossy(&bytes[..length]);
        }
        ensure!(reply.contains(expected), "`{command}` did not print {expected:?}:\n{reply}");
        Ok(began.elapsed().as_secs_f64())
    }
}

impl Drop for Gdb {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.replay), Signal::KILL);
        let _ = self.replay.wait();
    }
}
