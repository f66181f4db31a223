//! A temporary home in which commands run as an ordinary user, with a fixed environment.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::compile::{GUESTS, compile};
use super::{Finished, Run};

const NOBODY: u32 = 65534;

pub struct Sandbox {
    home: TempDir,
    /// Who to be, if the tests were started as root.
    user: Option<u32>,
}

impl Sandbox {
    pub fn new() -> Self {
        let home = tempfile::Builder::new().prefix("backspin-test-").tempdir().unwrap();
        let sandbox = Self { home, user: rustix::process::geteuid().is_root().then_some(NOBODY) };
        fs::create_dir(sandbox.path("bin")).unwrap();
        sandbox.give_away("");
        sandbox.give_away("bin");
        // The user may be unable to reach the build directory.
        let binary = Path::new(env!("CARGO_BIN_EXE_backspin"));
        if fs::hard_link(binary, sandbox.path("bin/backspin")).is_err() {
            sandbox.copy_in(binary, "bin/backspin");
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
        self.give_away(name);
    }

    /// Copies in a file from `guests/`.
    pub fn add_file(&self, name: &str) {
        self.copy_in(&Path::new(GUESTS).join(name), name);
    }

    /// Copies in `guests/NAME.c`, and builds it as `./NAME`. The flags follow `-g -O1 -pthread`.
    pub fn add_guest(&self, name: &str, flags: &[&str]) {
        self.add_guest_built_by("cc", name, flags);
    }

    pub fn add_guest_built_by(&self, compiler: &str, name: &str, flags: &[&str]) {
        let source = format!("{name}.c");
        self.copy_in(&compile(compiler, &source, flags), name);
        self.add_file(&source);
    }

    /// A command whose home and current directory is the sandbox, with `backspin` on its path.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.home.path()).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()));
        command.env("HOME", self.home.path()).env("TMPDIR", self.home.path());
        command.env("LC_ALL", "C").env("DEBUGINFOD_URLS", "");
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub fn backspin(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(self.path("bin/backspin"));
        command.args(arguments);
        command
    }

    /// Runs a shell script that must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> Finished {
        self.command("sh").args(["-ec", script]).run().succeeds()
    }

    /// Records `command` as the latest trace. `SNAPSHOT_EVERY` gives a default to `--snapshot-every`.
    pub fn record(&self, options: &[&str], command: &[&str]) -> Finished {
        let is_open = !options.iter().any(|option| option.starts_with("--snapshot-every"));
        let interval = std::env::var("SNAPSHOT_EVERY").ok().filter(|_| is_open);
        let interval = interval.map(|interval| format!("--snapshot-every={interval}"));
        self.backspin(&["record"]).args(interval).args(options).args(command).run()
    }

    /// Replays the latest trace with no debugger.
    pub fn replay(&self) -> Finished {
        self.backspin(&["replay", "-a"]).run()
    }

    /// Another process copies: a child forked while this one had the file open would keep it busy.
    pub fn copy_in(&self, file: &Path, name: &str) {
        Command::new("cp").arg(file).arg(self.path(name)).run().succeeds();
        self.give_away(name);
    }

    /// The processes that run this sandbox's own `backspin`, such as tracers.
    pub fn own_processes(&self) -> Vec<Pid> {
        let binary = self.path("bin/backspin");
        let all = fs::read_dir("/proc").unwrap().flatten();
        let own =
            all.filter(|it| fs::read_link(it.path().join("exe")).is_ok_and(|it| it == binary));
        own.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?)).collect()
    }

    /// Waits for a tracer that has outlived its `record`.
    pub fn await_own_processes(&self) {
        for _ in 0..6000 {
            if self.own_processes().is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        panic!("the tracer never ended");
    }

    fn give_away(&self, name: &str) {
        chown(self.path(name), self.user, self.user).unwrap();
    }
}

/// A tracer is in no group that a test kills. All that it traces dies with it.
impl Drop for Sandbox {
    fn drop(&mut self) {
        for pid in self.own_processes() {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}
