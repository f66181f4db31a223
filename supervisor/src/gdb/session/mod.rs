//! One client's session: the replay, and what the client believes about it.

mod calls;
mod commands;
mod jit;
mod jumping;
mod origin;
mod processes;
mod program;
mod running;
mod threads;

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use trace_format::{Addr, ThreadId};

use self::calls::Calls;
use super::checkpoints::Checkpoints;
use super::files::Files;
use super::inferior::{HeldInferior, Inferior};
use super::plan::{Catching, Plan};
use super::registers::RegisterTable;
use super::vdso;
use crate::cpu::this_cpu;
use crate::debugger::{Debugger, Options, Stop, StopReason};
use crate::trace::Trace;

/// Spells a time, given in nanoseconds since 1970, as the recording host would.
pub type SpellTime = Rc<dyn Fn(u64) -> String>;

/// What a client said of itself when it connected.
#[derive(Clone, Copy, Default)]
pub struct Client {
    pub is_gdb: bool,
    /// Whether it names a thread by its process as well.
    pub is_multiprocess: bool,
    pub follows_exec: bool,
    pub follows_forks: bool,
}

pub struct Session {
    pub debugger: Debugger,
    pub client: Client,
    pub files: Files,
    pub register_table: RegisterTable,
    /// What the client believes about the debugged process.
    pub inferior: Inferior,
    held: Vec<HeldInferior>,
    /// The held process that the client's packets are about, if any, and the thread that it named.
    addressed: Option<(i32, Option<u64>)>,
    pub catching: Catching,
    pub plan: Plan,
    /// The latest stop that the client was told of.
    pub stop: Stop,
    /// The thread whose registers the client reads, unless that one is not alive.
    inspected: Option<ThreadId>,
    /// The thread that the client last showed an interest in.
    pub selected: ThreadId,
    /// It is false between the client's `kill` and its `run`.
    pub is_alive: bool,
    /// Lines for the user. They can be sent only while the client waits for a stop.
    pub console: Vec<String>,
    /// The document that the client is reading.
    pub library_list: RefCell<Option<String>>,
    checkpoints: Checkpoints,
    question: origin::Question,
    calls: Calls,
    spell_time: SpellTime,
    /// Whether the user has seen the latest stop. gdb resumes from some by itself.
    is_stop_shown: bool,
    /// The reply to the latest `monitor quietly`.
    reply: String,
    /// Whether gdb had watchpoints during the latest `restart`, whose values it must read again.
    has_stale_watchpoints: bool,
    /// Where a JIT's descriptor tells of a change that the latest stop has undone.
    undone_jit_action: Option<Addr>,
    /// The first damage or divergence that the replay met.
    failure: Option<anyhow::Error>,
}

impl Session {
    pub fn new(trace: &Trace, options: &Options, spell_time: SpellTime) -> Result<Self> {
        Ok(Self::with(Debugger::new(trace, options)?, Files::new(trace.clone())?, spell_time))
    }

    fn with(debugger: Debugger, files: Files, spell_time: SpellTime) -> Self {
        let thread = debugger.last_stop().map_or(debugger.current_thread(), |stop| stop.thread);
        // A client that starts at a crash is told what it would be of a core file.
        let reason =
            debugger.fatal_signal().map_or(StopReason::Step, |(_, it)| StopReason::Signal(it));
        Self {
            register_table: RegisterTable::new(&debugger.trace().header().cpu, &this_cpu()),
            debugger,
            client: Client::default(),
            files,
            inferior: Inferior::default(),
            held: Vec::new(),
            addressed: None,
            catching: Catching::default(),
            plan: Plan::default(),
            stop: Stop { thread, reason },
            inspected: Some(thread),
            selected: thread,
            is_alive: true,
            console: Vec::new(),
            library_list: RefCell::default(),
            checkpoints: Checkpoints::default(),
            question: origin::Question::default(),
            calls: Calls::default(),
            spell_time,
            is_stop_shown: true,
            reply: String::new(),
            has_stale_watchpoints: false,
            undone_jit_action: None,
            failure: None,
        }
    }

    /// The next client finds the replay where it is, with its checkpoints.
    pub fn for_next_client(mut self) -> Result<Self> {
        self.inferior.breakpoints.clear(&mut self.debugger);
        self.abandon_calls()?;
        self.files.close_all();
        let mut next = Self::with(self.debugger, self.files, self.spell_time);
        (next.checkpoints, next.stop.thread) = (self.checkpoints, self.stop.thread);
        next.select(self.stop.thread);
        Ok(next)
    }

    /// Fills as much of `buffer` as the client can read, and says how much that was.
    pub fn read_memory(&mut self, start: Addr, buffer: &mut [u8]) -> usize {
        if let Some(rest) = self.allocated(start) {
            return buffer.iter_mut().zip(rest).map(|(to, from)| *to = *from).count();
        }
        self.read_reply(start, buffer).unwrap_or_else(|| {
            let length = self.debugger.read_memory(start, buffer);
            vdso::correct(&self.debugger, start, &mut buffer[..length]);
            self.show_opposite_jit_action(start, &mut buffer[..length]);
            length
        })
    }

    pub fn take_failure(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
