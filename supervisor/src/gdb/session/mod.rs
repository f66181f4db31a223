//! One client's session: the replay, and what the client believes about it.

mod calls;
mod commands;
mod jit;
mod jumping;
mod program;
mod running;
mod threads;

use std::collections::HashSet;

use anyhow::Result;
use gdbstub::common::Signal;
use trace_format::{Addr, ThreadId};

use super::breakpoints::Breakpoints;
use super::checkpoints::Checkpoints;
use super::files::Files;
use super::plan::Plan;
use super::registers::RegisterTable;
use super::symbols::Symbols;
use super::threads::KnownThreads;
use super::vdso;
use crate::cpu::this_cpu;
use crate::debugger::{Debugger, Options, Stop, StopReason};
use crate::trace::Trace;

/// What a client said of itself when it connected.
#[derive(Clone, Copy, Default)]
pub struct Client {
    pub is_gdb: bool,
    /// Whether it names a thread by its process as well.
    pub is_multiprocess: bool,
    pub follows_exec: bool,
}

pub struct Session {
    pub debugger: Debugger,
    pub client: Client,
    pub files: Files,
    pub register_table: RegisterTable,
    pub breakpoints: Breakpoints,
    pub symbols: Symbols,
    pub plan: Plan,
    /// The latest stop that the client was told of.
    pub stop: Stop,
    /// The thread whose registers the client reads, unless that one is not alive.
    inspected: Option<ThreadId>,
    /// The thread that the client last showed an interest in.
    pub selected: ThreadId,
    /// Signals that the client would only resume from.
    pub passed_signals: HashSet<Signal>,
    /// It is false between the client's `kill` and its `run`.
    pub is_alive: bool,
    /// Lines for the user. They can be sent only while the client waits for a stop.
    pub console: Vec<String>,
    /// The document that the client is reading.
    pub library_list: Option<String>,
    /// The loader's list when gdb last read it: the address of each link map, and of its library.
    libraries_shown: Option<Vec<(Addr, u64)>>,
    known_threads: KnownThreads,
    checkpoints: Checkpoints,
    /// Whether the user has seen the latest stop. gdb resumes from some by itself.
    is_stop_shown: bool,
    /// The reply to the latest `monitor quietly`.
    reply: String,
    /// Whether gdb had watchpoints during the latest `restart`, whose values it must read again.
    has_stale_watchpoints: bool,
    /// Where a JIT's descriptor tells of a change that the latest stop has undone.
    undone_jit_action: Option<Addr>,
    /// Whether gdb seems about to call a function.
    expects_call: bool,
    /// The first damage or divergence that the replay met.
    failure: Option<anyhow::Error>,
}

impl Session {
    pub fn new(trace: &Trace, options: &Options) -> Result<Self> {
        let debugger = Debugger::new(trace, options)?;
        let register_table = RegisterTable::new(&trace.header().cpu, &this_cpu());
        Ok(Self::with(debugger, Files::new(trace.clone())?, register_table))
    }

    fn with(debugger: Debugger, files: Files, register_table: RegisterTable) -> Self {
        let thread = debugger.current_thread();
        Self {
            debugger,
            client: Client::default(),
            files,
            register_table,
            breakpoints: Breakpoints::default(),
            symbols: Symbols::default(),
            plan: Plan::default(),
            stop: Stop { thread, reason: StopReason::Step },
            inspected: Some(thread),
            selected: thread,
            passed_signals: HashSet::new(),
            is_alive: true,
            console: Vec::new(),
            library_list: None,
            libraries_shown: None,
            known_threads: KnownThreads::default(),
            checkpoints: Checkpoints::default(),
            is_stop_shown: true,
            reply: String::new(),
            has_stale_watchpoints: false,
            undone_jit_action: None,
            expects_call: false,
            failure: None,
        }
    }

    /// The next client finds the replay where it is, with its checkpoints.
    pub fn for_next_client(mut self) -> Result<Self> {
        self.breakpoints.clear(&mut self.debugger);
        self.abandon_calls()?;
        self.files.close_all();
        let mut next = Self::with(self.debugger, self.files, self.register_table);
        (next.checkpoints, next.stop.thread) = (self.checkpoints, self.stop.thread);
        next.select(self.stop.thread);
        Ok(next)
    }

    /// Fills as much of `buffer` as the client can read, and says how much that was.
    pub fn read_memory(&mut self, start: Addr, buffer: &mut [u8]) -> usize {
        self.read_reply(start, buffer).unwrap_or_else(|| {
            let length = self.debugger.read_memory(start, buffer);
            vdso::correct(&mut self.debugger, start, &mut buffer[..length]);
            self.show_opposite_jit_action(start, &mut buffer[..length]);
            length
        })
    }

    pub fn take_failure(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
