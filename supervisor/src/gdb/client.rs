//! gdb's command line, to start it or to show the user.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, memfd_create};

use super::target::Inferior;

pub const SCRIPT: &str = include_str!("backspin.gdb");

/// How to connect gdb to a replay. Nothing from the trace is ever part of a gdb command.
pub struct Invocation {
    options: Vec<String>,
    executable: PathBuf,
}

impl Invocation {
    pub fn new(inferior: &mut Inferior, server: SocketAddr) -> Result<Self> {
        // Restarting a large replay can outlast gdb's usual patience of two seconds.
        let mut options = vec!["-l", "10000"];
        if inferior.files.loader_is_unchanged(&mut inferior.debugger) {
            options.extend(["-ex", "set sysroot /"]);
        }
        let connect = format!("target extended-remote {server}");
        options.extend(["-ex", "set exec-file-mismatch off", "-ex", &connect]);
        Ok(Self {
            options: options.into_iter().map(Into::into).collect(),
            executable: inferior.files.local_executable(&inferior.debugger)?,
        })
    }

    /// In the form that rr prints, which other tools parse.
    pub fn shell_line(&self) -> String {
        let options = self.options.iter().map(|option| format!("'{option}' "));
        let executable = self.executable.to_string_lossy().replace(char::is_control, "?");
        format!("  'gdb' {}'{}'", options.collect::<String>(), executable.replace('\'', r"'\''"))
    }

    /// gdb runs commands in the order given, so the user's come after the connection is made.
    pub fn start(&self, user_arguments: &[OsString]) -> Result<Child> {
        // gdb inherits the script's descriptor, so that no temporary directory is needed.
        let mut script = File::from(memfd_create("backspin.gdb", MemfdFlags::empty())?);
        script.write_all(SCRIPT.as_bytes())?;
        let mut gdb = Command::new("gdb");
        gdb.args(["-q", "-x", &format!("/proc/self/fd/{}", script.as_raw_fd())]);
        match gdb.args(&self.options).arg(&self.executable).args(user_arguments).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!(
                "cannot start gdb, which is not on PATH; install it, or use `replay -s PORT` and \
                 connect another debugger"
            ),
            result => result.context("cannot start gdb (`replay -s PORT` waits for any debugger)"),
        }
    }
}
