//! A syscall between its `Enter` and its `Return`.

use trace_format::syscalls::{self, Args, Plan, Syscall, Wait};
use trace_format::{Registers, Span, Stream};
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
        })
    }

    pub fn argument(&self, position: u8) -> u64 {
        self.args[usize::from(position)]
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
