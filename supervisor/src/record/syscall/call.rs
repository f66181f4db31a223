//! A syscall between its `Enter` and its `Return`.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use linux_raw_sys::general::{AT_FDCWD, PATH_MAX};
use trace_format::syscalls::{self, Args, Plan, Syscall, Wait};
use trace_format::{Addr, Registers, Span, Stream};
use zerocopy::FromZeros;

use super::scratch::TaskMemory;
use crate::record::lifecycle::spawn::CloneRequest;
use crate::record::mapping::changes::Target;
use crate::record::signal::Action;
use crate::tracee::Task;

pub struct Call {
    pub number: u32,
    /// The number by which the program made it, through `int 0x80`.
    pub i386_number: Option<u32>,
    pub row: &'static Syscall,
    pub args: Args,
    pub wait: Wait,
    /// The program's registers, just after its `syscall` instruction.
    pub registers: Registers,
    /// The kernel has restarted it.
    pub restarted: bool,
    pub plan: Plan,
    pub large_scratch: Option<Span>,
    /// The recorder's stream that it writes to.
    pub output: Option<Stream>,
    pub holds_output_lock: bool,
    /// The mapped file that it changes.
    pub target: Option<Target>,
    /// The thread whose memory it writes to from outside.
    pub remote: Option<Task>,
    /// What had to be read beforehand, as the call may overwrite it.
    pub clone: Option<CloneRequest>,
    pub trap_action: Option<Action>,
    /// It is an `exec` for which `rdtsc` has been let run.
    pub frees_rdtsc: bool,
}

impl Call {
    pub fn new(number: u32, registers: &Registers) -> Box<Self> {
        let args = registers.syscall_args();
        let row = syscalls::describe(number, &args);
        Box::new(Self {
            number,
            i386_number: None,
            row,
            args,
            wait: row.wait(&args),
            registers: *registers,
            restarted: false,
            plan: Plan::new_zeroed(),
            large_scratch: None,
            output: None,
            holds_output_lock: false,
            target: None,
            remote: None,
            clone: None,
            trap_action: None,
            frees_rdtsc: false,
        })
    }

    pub fn argument(&self, position: u8) -> u64 {
        self.args[usize::from(position)]
    }

    /// The recorder's way to the file that the arguments at these positions name.
    pub fn link_to(&self, task: Task, directory: Option<u8>, path: u8) -> io::Result<PathBuf> {
        let mut name = [0; PATH_MAX as usize];
        let length = task.read_some(Addr(self.argument(path)), &mut name)?;
        let name = name[..length].split(|byte| *byte == 0).next().unwrap_or_default();
        // The supervisor would take these to mean itself.
        let own = name
            .strip_prefix(b"/proc/self/")
            .or(name.strip_prefix(b"/dev/").filter(|rest| rest.starts_with(b"fd/")));
        let name = own.unwrap_or(name);
        let base = match directory.map_or(AT_FDCWD, |directory| self.argument(directory) as i32) {
            _ if own.is_some() => task.proc_path(""),
            _ if name.starts_with(b"/") => task.proc_path("root"),
            AT_FDCWD => task.proc_path("cwd/"),
            fd => task.proc_path(format_args!("fd/{fd}/")),
        };
        Ok(PathBuf::from(OsStr::from_bytes(&[base.as_bytes(), name].concat())))
    }

    /// The memory that it has written out, given its result.
    pub fn sent(&self, task: Task, result: i64) -> Vec<Span> {
        let (mut spans, memory) = (Vec::new(), &mut TaskMemory::new(task));
        // It fails only if another thread has unmapped the vectors since, and then so has the output.
        let _ = syscalls::sent(self.row, &self.args, result, memory, &mut |span| spans.push(span));
        spans
    }

    pub fn enter_event(&self) -> trace_format::Event<'static> {
        trace_format::Event::Enter(trace_format::Call::new(
            self.number,
            self.row.arity(),
            &self.registers,
        ))
    }
}
