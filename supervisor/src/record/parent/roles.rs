//! Splits the process that the user started into the program, the tracer and perhaps a relay.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use linux_raw_sys::ptrace::PTRACE_O_TRACEEXIT;
use rustix::io::Errno;
use rustix::process::{self as own, PTracer, Pid};

use super::relay::{Relay, Terminal};
use crate::sys::{descriptor, process, query};
use crate::tracee::{Signal, Task};

#[derive(Clone, Copy, PartialEq)]
pub enum Arrangement {
    /// The process that was started becomes the program.
    StandIn,
    /// It stays as the parent until the last recorded process has ended.
    Wait,
    /// The same for one run of a hunt, which is killed whole when that process is.
    Attempt,
    /// It is PID 1, and all ends with the program's first process.
    Container,
}

pub enum Role {
    Program(Line),
    Tracer(Line),
    Relay(Relay),
}

/// Joins the program's process and the tracer until the one has seized the other.
pub struct Line {
    socket: UnixStream,
    /// The process that the user started.
    pub(super) starter: i32,
    pub(super) arrangement: Arrangement,
}

impl Arrangement {
    /// Returns once in each process. The caller has no other thread.
    pub fn split(self) -> io::Result<Role> {
        let starter = std::process::id() as i32;
        let (programs, tracers) = UnixStream::pair()?;
        let [programs, tracers] =
            [programs, tracers].map(|socket| Line { socket, starter, arrangement: self });
        // The tracer and the relay keep every signal blocked from their first instruction on.
        let mask = process::block_signals(u64::MAX)?;
        if self == Self::StandIn {
            if fork_orphan()? {
                return self.become_tracer(tracers);
            }
        } else {
            let ignores_children = query::set_ignored(Signal::SIGCHLD.0.into(), false)?;
            let terminal = Terminal::find();
            let Some(tracer) = process::fork_and_return()? else {
                return self.become_tracer(tracers);
            };
            let was_in_front = terminal.is_ours();
            if let Some(program) = process::fork_and_return()? {
                // Both sides do this, so that it is done whichever goes on first.
                let _ = own::setpgid(Pid::from_raw(program), Pid::from_raw(program));
                let _ = descriptor::close_inherited();
                return Ok(Role::Relay(Relay::new(self, program, tracer, terminal)));
            }
            own::setpgid(None, None)?;
            if was_in_front {
                terminal.give_to(own::getpid());
            }
            query::set_ignored(Signal::SIGCHLD.0.into(), ignores_children)?;
        }
        process::set_signal_mask(mask)?;
        Ok(Role::Program(programs))
    }

    fn become_tracer(self, line: Line) -> io::Result<Role> {
        own::setsid()?;
        if self == Self::Attempt {
            own::set_parent_process_death_signal(Some(own::Signal::KILL))?;
        }
        Ok(Role::Tracer(line))
    }
}

/// Forks a process that is no child of this one, and returns true in it.
fn fork_orphan() -> io::Result<bool> {
    // A subreaper would get it back as a child, for which the program might wait for ever.
    let is_subreaper = own::child_subreaper().is_ok_and(|it| it.is_some());
    if is_subreaper {
        own::set_child_subreaper(None)?;
    }
    let is_orphan = process::fork_twice()?;
    if is_subreaper && !is_orphan {
        own::set_child_subreaper(Some(own::getpid()))?;
    }
    Ok(is_orphan)
}

impl Line {
    /// The program's side. The inner error is ptrace's.
    pub fn await_tracer(mut self) -> io::Result<io::Result<()>> {
        let tracer = Pid::from_raw(self.receive()?).ok_or(Errno::SRCH)?;
        // Yama lets only an ancestor attach unasked. Without Yama this fails, and is not needed.
        let _ = own::set_ptracer(PTracer::ProcessID(tracer));
        self.send(std::process::id() as i32)?;
        let errno = self.receive()?;
        let _ = own::set_ptracer(PTracer::None);
        Ok(if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) })
    }

    /// The tracer's side. If it fails, the other has died or says why.
    pub fn seize(&mut self) -> Option<Task> {
        self.send(std::process::id() as i32).ok()?;
        let seized = Task::seize(self.receive().ok()?, PTRACE_O_TRACEEXIT);
        let errno = seized.as_ref().err().and_then(io::Error::raw_os_error);
        let _ = self.send(errno.unwrap_or(0));
        seized.ok()
    }

    fn send(&mut self, word: i32) -> io::Result<()> {
        self.socket.write_all(&word.to_ne_bytes())
    }

    fn receive(&mut self) -> io::Result<i32> {
        let mut word = [0; 4];
        self.socket.read_exact(&mut word).map(|()| i32::from_ne_bytes(word))
    }
}
