//! What the trace itself says of its threads and processes, with no replay.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use syscalls::Sysno;
use trace_format::syscalls::uring::Transfer;
use trace_format::syscalls::{Args, describe};
use trace_format::{Completion, Event, ProcessId, Registers, ThreadId, ThreadPast};

use crate::debugger::{Interrupted, Signal, SignalInfo};
use crate::trace::{Context, Trace};

/// Go prints a panic a word at a time, so a screenful of it takes this many calls.
const STDERR_WRITES: usize = 256;

/// A moment between two events, and the thread that the events there belong to.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    /// The index of the next event.
    pub index: u64,
    /// The number of the latest stop.
    pub event: u64,
    pub thread: ThreadId,
    pub process: ProcessId,
}

/// A syscall, marked just after its entry.
#[derive(Clone, Copy, Debug)]
pub struct Called {
    pub mark: Mark,
    pub number: u32,
    pub args: Args,
}

impl Called {
    /// The call that a request of asynchronous I/O amounts to.
    pub fn of_request(done: &Completion, mark: Mark) -> Self {
        Self { mark, number: done.number, args: done.syscall_args() }
    }

    pub fn sysno(&self) -> Option<Sysno> {
        Sysno::new(self.number as usize)
    }

    pub fn name(&self) -> &'static str {
        describe(self.number, &self.args).name()
    }
}

/// It is shown each event, with the moment just after it and the call that its thread is in.
pub type Visitor<'a> = &'a mut dyn FnMut(&Event, Mark, Option<&Called>) -> ControlFlow<()>;

pub fn walk(trace: &Trace, interrupted: &mut dyn FnMut() -> bool, visit: Visitor) -> Result<()> {
    let (mut cursor, mut context) = (trace.cursor(), Context::new(trace));
    let (index, process) = (trace.first_index(), trace.first_process());
    let mut mark = Mark { index, event: context.stops, thread: ThreadId(1), process };
    let mut calls = BTreeMap::new();
    while let Some(entry) = cursor.read()? {
        let event = entry.event();
        context.pass(&event);
        (mark.index, mark.event) = (mark.index + 1, context.stops);
        mark.process = context.thread.ids.map_or(mark.process, |ids| ids.process);
        match &event {
            Event::Switch(thread) => mark.thread = *thread,
            Event::Enter(call) | Event::ThreadPast(ThreadPast { call: Some(call), .. }) => {
                let args = std::array::from_fn(|at| call.args.get(at).copied().unwrap_or(0));
                calls.insert(mark.thread, Called { mark, number: call.number, args });
            }
            _ => {}
        }
        let call = context.thread.call.as_ref().and_then(|_| calls.get(&mark.thread));
        if visit(&event, mark, call).is_break() {
            break;
        }
        ensure!(!mark.index.is_multiple_of(4096) || !interrupted(), Interrupted);
    }
    Ok(())
}

/// What a thread did last.
#[derive(Clone, Copy, Default)]
pub enum Activity {
    #[default]
    Nothing,
    Waiting(Called),
    Returned(Called),
    Running,
}

#[derive(Default)]
pub struct ThreadLife {
    pub tid: i32,
    /// The call that made it.
    pub creator: Option<Called>,
    pub last: Activity,
    /// Its latest fault. Of several in a row in one state, as when a handler returns, the first.
    pub fault: Option<(Mark, Signal, Registers)>,
    /// The kernel's description of that fault.
    pub fault_info: Option<SignalInfo>,
}

#[derive(Default)]
pub struct ProcessLife {
    /// The signal that killed it, marked just before its delivery.
    pub fatal: Option<(Mark, SignalInfo)>,
    /// The last call of `exit_group`, or else of `exit`.
    pub exit: Option<Called>,
    /// Just before a signal ended the first of its threads.
    pub killed: Option<Mark>,
    /// Its last writes to descriptor 2.
    pub stderr: VecDeque<Called>,
}

impl ProcessLife {
    fn note_stderr(&mut self, call: Called) {
        if self.stderr.len() == STDERR_WRITES {
            self.stderr.pop_front();
        }
        self.stderr.push_back(call);
    }
}

#[derive(Default)]
pub struct Survey {
    pub threads: BTreeMap<ThreadId, ThreadLife>,
    pub processes: BTreeMap<ProcessId, ProcessLife>,
    /// The first arguments of the calls that sent `SIGKILL`.
    pub kill_targets: Vec<i32>,
    /// What kept the rest of the trace from being read.
    pub damage: Option<anyhow::Error>,
}

/// The results with which the kernel ends a wait that has not had what it waited for.
fn is_interruption(result: i64) -> bool {
    matches!(result, -4 | -516..=-512)
}

impl Survey {
    pub fn take(trace: &Trace, interrupted: &mut dyn FnMut() -> bool) -> Result<Self> {
        let mut survey = Self::default();
        let outcome = walk(trace, interrupted, &mut |event, mark, call| {
            survey.note(event, mark, call);
            ControlFlow::Continue(())
        });
        match outcome {
            Err(error) if error.is::<Interrupted>() => Err(error),
            outcome => Ok(Self { damage: outcome.err(), ..survey }),
        }
    }

    fn note(&mut self, event: &Event, mark: Mark, call: Option<&Called>) {
        let thread = self.threads.entry(mark.thread).or_default();
        let process = self.processes.entry(mark.process).or_default();
        let before = Mark { index: mark.index - 1, ..mark };
        match (event, call) {
            (Event::Enter(_), Some(&call)) => {
                thread.last = Activity::Waiting(call);
                match call.sysno() {
                    Some(Sysno::write | Sysno::writev) if call.args[0] as i32 == 2 => {
                        process.note_stderr(call)
                    }
                    Some(Sysno::exit_group | Sysno::exit) => process.exit = Some(call),
                    Some(Sysno::kill) if call.args[1] as u8 == Signal::SIGKILL.0 => {
                        self.kill_targets.push(call.args[0] as i32);
                    }
                    _ => {}
                }
            }
            (Event::Completion(done), _)
                if done.number == Transfer::Write as u32 && done.args[0] == 2 =>
            {
                process.note_stderr(Called::of_request(done, mark))
            }
            (&Event::Return(result), Some(&call)) if !is_interruption(result) => {
                thread.last = Activity::Returned(call);
            }
            (Event::Point(_) | Event::Instruction { .. }, _) => thread.last = Activity::Running,
            (&Event::Fault { signal, registers }, _) => {
                thread.last = Activity::Running;
                let is_repeat = thread.fault.is_some_and(|(first, _, state)| {
                    state == registers && mark.event - first.event <= 8
                });
                if !is_repeat {
                    thread.fault = Some((mark, Signal(signal), registers));
                    thread.fault_info = None;
                }
            }
            (&Event::Signal { signal, fatal, info }, _) => {
                let mut bytes = [0; 128];
                bytes.iter_mut().zip(info.0).for_each(|(to, from)| *to = *from);
                bytes[0] = signal;
                let info = SignalInfo(bytes);
                if info.is_fault() {
                    thread.fault_info.get_or_insert(info);
                }
                if fatal {
                    process.fatal.get_or_insert((before, info));
                }
            }
            (Event::Exit { status }, _) if status & 0x7f != 0 => {
                process.killed.get_or_insert(before);
            }
            (Event::Exec(exec), _) => {
                (thread.tid, thread.fault) = (exec.pid, None);
                process.killed = None;
            }
            (Event::ThreadPast(past), _) => {
                (thread.tid, thread.creator) = (past.tid, None);
                thread.last = call.copied().map_or(Activity::Running, Activity::Waiting);
            }
            (Event::Spawn(spawn), _) => {
                let born =
                    ThreadLife { tid: spawn.tid, creator: call.copied(), ..Default::default() };
                self.threads.insert(spawn.thread, born);
            }
            _ => {}
        }
    }
}
