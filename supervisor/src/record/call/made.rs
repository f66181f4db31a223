//! A syscall between its `Enter` and its `Return`.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::{AT_FDCWD, PATH_MAX};
use trace_format::syscalls::{self, Args, Memory, Plan, Syscall, Unprepared, Wait};
use trace_format::{Addr, Event, Registers, Span};

use super::memory::{TaskMemory, end_of_writable};
use super::scratch::{LargeScratch, Lease, is_bulk_read};
use super::sockets;
use crate::record::files;
use crate::tracee::{Stopped, Task, image};

/// An `orig_rax` that means "in no syscall", as the kernel reads only its low half. Every entry to
/// the kernel overwrites it, so a thread that still has it has run no instruction since.
pub const UNMOVED: u64 = 0x5a5a_5a5a_ffff_ffff;

pub const VSYSCALL_PAGE: Addr = Addr(0xffff_ffff_ff60_0000);

/// Whether a thread with these registers is entering a syscall, or has yet to leave one.
pub fn is_in_syscall(registers: &Registers) -> bool {
    registers.orig_rax as i32 >= 0
}

/// The registers with which a thread makes again the call that it entered with `registers`, where
/// `rax` is the call's number.
pub fn rewound(registers: &Registers) -> Registers {
    Registers { rip: registers.rip - 2, orig_rax: UNMOVED, ..*registers }
}

#[derive(Clone)]
pub struct Call {
    pub number: u32,
    /// The number by which the program made it, through `int 0x80`.
    pub i386_number: Option<u32>,
    pub row: &'static Syscall,
    pub args: Args,
    /// What the kernel gets in place of `args`.
    pub kernel_args: Args,
    pub wait: Wait,
    /// The program's registers, just after its `syscall` instruction.
    pub registers: Registers,
    /// The kernel has restarted it.
    pub restarted: bool,
    /// The kernel is not making it, and only lets the thread sleep.
    pub is_emulated: bool,
    /// Tracing has woken it from a wait that it ended with no error, so it has to be made again.
    pub has_ended_early: bool,
    /// Where the kernel writes the outputs. A call that nothing has prepared has none to collect.
    pub(super) plan: Option<Plan>,
    large_scratch: Option<Rc<Lease>>,
}

impl Call {
    pub fn new(number: u32, registers: &Registers) -> Self {
        let args = registers.syscall_args();
        let row = syscalls::describe(number, &args);
        Self {
            number,
            i386_number: None,
            row,
            args,
            kernel_args: args,
            wait: row.wait(&args),
            registers: *registers,
            restarted: false,
            is_emulated: false,
            has_ended_early: false,
            plan: None,
            large_scratch: None,
        }
    }

    pub fn argument(&self, position: u8) -> u64 {
        self.args[usize::from(position)]
    }

    /// The recorder's way to the file that the arguments at these positions name.
    pub fn link_to(&self, task: Task, directory: Option<u8>, path: u8) -> io::Result<PathBuf> {
        let mut name = [0; PATH_MAX as usize];
        let length = task.read_some(Addr(self.argument(path)), &mut name)?;
        let name = name[..length].split(|byte| *byte == 0).next().unwrap_or_default();
        let directory = directory.map_or(AT_FDCWD, |directory| self.argument(directory) as i32);
        Ok(files::link_at(task, directory, name))
    }

    pub fn enter_event(&self) -> Event<'static> {
        Event::Enter(trace_format::Call::new(self.number, self.row.arity(), &self.registers))
    }

    /// The memory that it has written out, given its result.
    pub fn sent(&self, task: Task, result: i64) -> io::Result<Vec<Span>> {
        let (mut spans, mut memory) = (Vec::new(), TaskMemory::new(task));
        // A fault means that another thread has unmapped the vectors since, and so the output too.
        let _ = syscalls::sent(self.row, &self.args, result, &mut memory, &mut |it| spans.push(it));
        memory.finish().map(|_| spans)
    }

    /// Lets the kernel write the outputs where the program wants them.
    pub fn leave_outputs_in_place(&mut self, task: Task) -> io::Result<()> {
        self.prepare(task, None).map(drop)
    }

    /// Sends the outputs to `scratch`, or to large scratch space if they need more. Where there is
    /// no room for them at all, or they would double a bulk read, the call becomes one that keeps the baton.
    pub fn redirect_outputs(
        &mut self,
        stopped: &mut Stopped,
        scratch: Span,
        large: &LargeScratch,
    ) -> io::Result<()> {
        let mut prepared = self.prepare(stopped.task(), Some(scratch))?;
        if let Err(Unprepared::NeedsScratch(length)) = prepared
            && !is_bulk_read(stopped.task(), self.number, self.args[0] as u32, length)
            && let Some(lease) = large.lease(stopped, length)?
        {
            prepared = self.prepare(stopped.task(), Some(lease.span()))?;
            self.large_scratch = Some(Rc::new(lease));
        }
        match prepared {
            Ok(()) => return Ok(()),
            Err(Unprepared::Fault) if self.mirror_bad_buffer(stopped, scratch, large)? => {
                return Ok(());
            }
            // The kernel will meet the same bad pointer, perhaps only after it has waited.
            Err(Unprepared::Fault) => {}
            Err(Unprepared::NeedsScratch(_)) => self.wait = Wait::Never,
        }
        self.leave_outputs_in_place(stopped.task())
    }

    /// For a buffer of which only the start can be written: gives the kernel scratch space that ends
    /// as soon, so that it takes no more data than it would natively. Says whether it has.
    fn mirror_bad_buffer(
        &mut self,
        stopped: &mut Stopped,
        scratch: Span,
        large: &LargeScratch,
    ) -> io::Result<bool> {
        let (task, args) = (stopped.task(), self.kernel_args);
        let mut memory = TaskMemory::new(task);
        let buffer = syscalls::data_buffer(self.row, &args, &mut memory);
        memory.finish()?;
        let Some((position, home)) = buffer else { return Ok(false) };
        let length = end_of_writable(task, home.start)? - home.start;
        if length == 0 || length >= home.length {
            return Ok(false);
        }
        let Some(lease) = large.lease(stopped, length)? else { return Ok(false) };
        self.kernel_args[position] = 0;
        if self.prepare(task, Some(scratch))?.is_err() {
            self.kernel_args = args;
            return Ok(false);
        }
        let given = Span { start: lease.span().end() - length, length };
        self.plan.get_or_insert_default().redirect(position, given);
        (self.kernel_args[position], self.large_scratch) = (given.start.0, Some(Rc::new(lease)));
        Ok(true)
    }

    fn prepare(&mut self, task: Task, scratch: Option<Span>) -> io::Result<Result<(), Unprepared>> {
        let (mut memory, plan) = (TaskMemory::new(task), self.plan.insert(Plan::default()));
        let prepared = syscalls::prepare(self.row, &self.kernel_args, scratch, &mut memory, plan);
        memory.finish()?;
        Ok(prepared.map(|args| self.kernel_args = args))
    }

    pub fn large_scratch(&self) -> Option<Rc<Lease>> {
        self.large_scratch.clone()
    }

    /// Whether the kernel may have written outputs anywhere but in their places.
    pub fn has_redirected_outputs(&self) -> bool {
        self.plan.is_some()
    }

    /// Copies the outputs into place, which may be repeated. Returns the spans that changed, and the
    /// result for the program: `EFAULT` if there was no such place.
    pub fn deliver_outputs(&self, result: i64, memory: &mut impl Memory) -> (Vec<Span>, i64) {
        let mut spans = Vec::new();
        let delivered = self.plan.iter().try_for_each(|plan| {
            syscalls::finish(self.row, &self.args, plan, result, memory, &mut |it| spans.push(it))
        });
        (spans, if delivered.is_ok() { result } else { -i64::from(EFAULT) })
    }

    /// The registers that the kernel has left, at the program's site even if the call was vouched for.
    pub fn left(&self, live: &Registers) -> Registers {
        let rip = if live.ip() == image::INJECTED { self.registers.rip } else { live.rip };
        let orig_rax = if is_in_syscall(live) && !self.is_emulated {
            live.orig_rax
        } else {
            self.number.into()
        };
        Registers { rip, orig_rax, rax: sockets::first_result(self, live.rax), ..*live }
    }

    /// The registers with which the program sees it end, from those that the kernel has left.
    pub fn returning(&self, left: &Registers, result: i64) -> Registers {
        let mut registers = Registers { rax: result as u64, ..*left };
        registers.set_syscall_args(self.registers.syscall_args());
        registers
    }
}
