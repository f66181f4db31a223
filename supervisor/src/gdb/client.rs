//! gdb's command line, to start it or to show the user.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Result, anyhow};
use rustix::fs::{MemfdFlags, memfd_create};

use super::target::Inferior;

pub const SCRIPT: &str = include_str!("backspin.gdb");

#[derive(clap::Args)]
pub struct ClientOptions {
    /// The gdb to start
    #[arg(short, long, value_name = "PROGRAM", default_value = "gdb")]
    debugger: PathBuf,
    /// Have gdb read every library from the trace, even one that is unchanged on this machine
    #[arg(long)]
    serve_files: bool,
}

/// How to connect gdb to a replay. Nothing from the trace is ever part of a gdb command.
pub struct Invocation {
    program: PathBuf,
    options: Vec<String>,
    executable: PathBuf,
}

impl Invocation {
    pub fn new(
        client: &ClientOptions,
        inferior: &mut Inferior,
        server: SocketAddr,
    ) -> Result<Self> {
        // Restarting a large replay can outlast gdb's usual patience of two seconds.
        let mut options = vec!["-l", "10000"];
        if !client.serve_files && inferior.files.loader_is_unchanged(&mut inferior.debugger) {
            options.extend(["-ex", "set sysroot /"]);
        }
        let connect = format!("target extended-remote {server}");
        options.extend(["-ex", "set exec-file-mismatch off", "-ex", &connect]);
        Ok(Self {
            program: client.debugger.clone(),
            options: options.into_iter().map(Into::into).collect(),
            executable: inferior.files.local_executable(&inferior.debugger)?,
        })
    }

    /// In the form that rr prints, which other tools parse.
    pub fn shell_line(&self) -> String {
        let quote = |word: &OsStr| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
        let words = [self.program.as_os_str()].into_iter().chain(self.arguments());
        format!("  {}", words.map(quote).collect::<Vec<_>>().join(" "))
            .replace(char::is_control, "?")
    }

    fn arguments(&self) -> impl Iterator<Item = &OsStr> {
        self.options.iter().map(OsStr::new).chain([self.executable.as_os_str()])
    }

    /// gdb runs commands in the order given, so the user's come after the connection is made.
    pub fn start(&self, user_arguments: &[OsString]) -> Result<Child> {
        // gdb inherits the script's descriptor, so that no temporary directory is needed.
        let mut script = File::from(memfd_create("backspin.gdb", MemfdFlags::empty())?);
        script.write_all(SCRIPT.as_bytes())?;
        let mut gdb = Command::new(&self.program);
        gdb.args(["-q", "-x", &format!("/proc/self/fd/{}", script.as_raw_fd())]);
        gdb.args(self.arguments()).args(user_arguments).spawn().map_err(|error| {
            anyhow!(
                "cannot start {:?}: {error}; install gdb, name one with -d, or use `replay -s PORT` \
                 and connect another debugger",
                self.program
            )
        })
    }
}
