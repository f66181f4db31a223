//! The command line of gdb or lldb, to start it or to show the user.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Result, anyhow};
use rustix::fs::{MemfdFlags, memfd_create};

use super::session::Session;

pub const SCRIPT: &str = include_str!("backspin.gdb");

#[derive(clap::Args)]
pub struct ClientOptions {
    /// The gdb or lldb to start
    #[arg(short, long, value_name = "PROGRAM", default_value = "gdb")]
    debugger: PathBuf,
    /// Run the debugger's commands in FILE once it is connected
    #[arg(short = 'x', long, value_name = "FILE")]
    gdb_x: Vec<OsString>,
    /// Pass an argument to the debugger
    #[arg(short = 'o', long = "debugger-option", value_name = "ARG", allow_hyphen_values = true)]
    pub arguments: Vec<OsString>,
    /// Have gdb use this interpreter, such as `mi`
    #[arg(short, long, value_name = "NAME")]
    interpreter: Option<OsString>,
    /// Have gdb print file names for Emacs
    #[arg(long)]
    fullname: bool,
    /// Have gdb read every library from the trace, even one that is unchanged on this machine
    #[arg(long)]
    serve_files: bool,
}

impl ClientOptions {
    fn is_lldb(&self) -> bool {
        self.debugger.file_name().is_some_and(|name| name.to_string_lossy().contains("lldb"))
    }
}

/// How to connect a debugger to a replay. Nothing from the trace is ever part of one of its commands.
pub struct Invocation<'a> {
    client: &'a ClientOptions,
    arguments: Vec<OsString>,
}

impl<'a> Invocation<'a> {
    pub fn new(
        client: &'a ClientOptions,
        session: &mut Session,
        server: SocketAddr,
    ) -> Result<Self> {
        let mut arguments = Vec::new();
        let mut add = |option: &str, value: &dyn AsRef<OsStr>| {
            arguments.extend([option.into(), value.as_ref().to_owned()])
        };
        // Both run commands in the order given, so the user's come after the connection is made.
        if client.is_lldb() {
            add("-o", &format!("gdb-remote {server}"));
            client.gdb_x.iter().for_each(|script| add("-s", script));
        } else {
            // Restarting a large replay can outlast gdb's usual patience of two seconds.
            add("-l", &"10000");
            for command in session.files.unpacked.iter().flat_map(|it| it.gdb_commands()) {
                add("-iex", &command);
            }
            if !client.serve_files && session.files.loader_is_unchanged(&session.debugger) {
                add("-ex", &"set sysroot /");
            }
            add("-ex", &"set exec-file-mismatch off");
            add("-ex", &format!("target extended-remote {server}"));
            client.gdb_x.iter().for_each(|script| add("-x", script));
            client.interpreter.iter().for_each(|name| add("-i", name));
            arguments.extend(client.fullname.then(|| "--fullname".into()));
        }
        arguments.extend_from_slice(&client.arguments);
        arguments.push(session.files.local_executable(&session.debugger, client.is_lldb())?.into());
        Ok(Self { client, arguments })
    }

    /// The command for the user to run. It has the form that rr prints, since other tools parse that.
    pub fn announcement(&self) -> String {
        let quote = |word: &OsStr| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
        let words = self.arguments.iter().map(OsString::as_os_str);
        let words: Vec<_> =
            [self.client.debugger.as_os_str()].into_iter().chain(words).map(quote).collect();
        let name = if self.client.is_lldb() { "lldb" } else { "gdb" };
        format!("Launch {name} with\n  {}\n", words.join(" ").replace(char::is_control, "?"))
    }

    pub fn start(&self) -> Result<Child> {
        let program = &self.client.debugger;
        let mut command = Command::new(program);
        // gdb inherits the script's descriptor, so that no temporary directory is needed.
        let mut script = File::from(memfd_create("backspin.gdb", MemfdFlags::empty())?);
        if !self.client.is_lldb() {
            script.write_all(SCRIPT.as_bytes())?;
            command.args(["-q", "-x", &format!("/proc/self/fd/{}", script.as_raw_fd())]);
        }
        command.args(&self.arguments).spawn().map_err(|error| {
            anyhow!(
                "cannot start {program:?}: {error}; install gdb, name one with -d, or use \
                 `replay -s PORT` and connect another debugger"
            )
        })
    }
}
