//! A directory in which a program runs, and is attached to.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use backspin_bench::REPOSITORY;
use backspin_bench::process::{command_in, run};
use rustix::process::{Pid, Signal, geteuid, kill_process, kill_process_group};
use tempfile::TempDir;

/// Who the programs run as, when root starts this. PostgreSQL refuses root.
const NOBODY: u32 = 65534;
const TIME_LIMIT: Duration = Duration::from_secs(300);
const ADD_POSTGRES: &str = "PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH";

pub struct Site {
    directory: TempDir,
    backspin: PathBuf,
}

/// Dropping it ends its process group.
pub struct Background {
    pub child: Child,
    output: PathBuf,
}

impl Site {
    /// It holds the files of `bench/programs`, `bench/workloads` and `tests/guests`, and an empty `run`.
    pub fn new(backspin: &Path, setup: &str) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
        let inputs = ["bench/programs/.", "bench/workloads/.", "tests/guests/."];
        let inputs = inputs.map(|folder| Path::new(REPOSITORY).join(folder));
        run(command_in(directory.path(), "cp").arg("-r").args(inputs).arg("."))?;
        if geteuid().is_root() {
            chown(&directory, Some(NOBODY), None)?;
        }
        let site = Self { directory, backspin: backspin.into() };
        run(&mut site.shell(&format!("mkdir run\n{setup}")))?;
        Ok(site)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = command_in(self.directory.path(), "sh");
        command.arg("-ec").arg(format!("{ADD_POSTGRES}\n{script}")).stdin(Stdio::null());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn backspin(&self, words: &str) -> Command {
        let mut command = command_in(self.directory.path(), &self.backspin);
        command.args(words.split_whitespace());
        command
    }

    /// Both of its outputs go to the file `name`.
    pub fn start(&self, name: &str, command: &mut Command) -> Result<Background> {
        let output = self.path(name);
        let file = File::create(&output)?;
        let child = command.stdout(file.try_clone()?).stderr(file).process_group(0).spawn()?;
        Ok(Background { child, output })
    }

    /// Attaches, and returns once the program runs under the recorder and its first snapshot is whole.
    pub fn attach(&self, program: &Background) -> Result<Background> {
        let _ = fs::remove_dir_all(self.path("trace"));
        let record = format!("record -o trace --tree --pid {}", program.child.id());
        let mut recording = self.start("record.log", &mut self.backspin(&record))?;
        let has_snapshot = |_: &str| {
            let names = fs::read_dir(self.path("trace")).into_iter().flatten().flatten();
            names.map(|it| it.file_name()).any(|it| it.to_string_lossy().starts_with("snapshot"))
        };
        recording.wait_until(has_snapshot)?;
        Ok(recording)
    }
}

impl Background {
    pub fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.output)?).into_owned())
    }

    pub fn tracer(&self) -> Result<Pid> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let id =
            status.lines().find_map(|line| line.strip_prefix("TracerPid:")?.trim().parse().ok());
        id.and_then(Pid::from_raw).context("it has no tracer")
    }

    /// `holds` is given its output so far.
    pub fn wait_until(&mut self, holds: impl Fn(&str) -> bool) -> Result<String> {
        let began = Instant::now();
        loop {
            let (has_ended, output) = (self.child.try_wait()?.is_some(), self.output()?);
            if holds(&output) {
                return Ok(output);
            }
            ensure!(!has_ended && began.elapsed() < TIME_LIMIT, "it came no further:\n{output}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits for it to succeed, and gives its output.
    pub fn finish(mut self) -> Result<String> {
        let began = Instant::now();
        while self.child.try_wait()?.is_none() && began.elapsed() < TIME_LIMIT {
            std::thread::sleep(Duration::from_millis(20));
        }
        let (status, output) = (self.child.try_wait()?, self.output()?);
        let last_words = &output[output.floor_char_boundary(output.len().saturating_sub(2000))..];
        ensure!(status.is_some_and(|it| it.success()), "it failed ({status:?}):\n{last_words}");
        Ok(output)
    }

    pub fn terminate(self) -> Result<String> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        self.finish()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
