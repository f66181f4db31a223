//! A point whose pages have yet to be hashed. Any thread can do that, and emit the events.

use std::io;
use std::sync::{Arc, Mutex};

use trace_format::page_hash::page_hash;
use trace_format::{Bytes, Event, PAGE_SIZE, Pairs, Point, Registers, Span};

use super::hashes::{self, Hashed};
use super::pages;
use super::witnesses::{History, Witnesses};
use crate::procfs::maps;
use crate::tracee::{Memory, Stopped, Task};

/// What one point leaves for the next. A point that begins before the last is finished goes without.
#[derive(Default)]
pub struct Legacy {
    history: History,
    /// Where all pages are hashed at every point: their hashes, in order of address.
    hashes: Vec<Hashed>,
}

pub struct Draft {
    registers: Registers,
    extended: Vec<u8>,
    cpu_nanoseconds: u64,
    unhashed: Vec<Span>,
    /// Whether the pages are all that are resident, and so likely to be listed again.
    lists_all: bool,
    witnesses: Witnesses,
    previous: Vec<Hashed>,
    changed: Vec<Hashed>,
    unchanged: Vec<Hashed>,
    heir: Arc<Mutex<Legacy>>,
    is_whole: bool,
}

impl Draft {
    pub(super) fn new(
        stopped: &Stopped,
        memory: &Memory,
        cpu_nanoseconds: u64,
        (unhashed, lists_all): (Vec<Span>, bool),
        heir: Arc<Mutex<Legacy>>,
    ) -> io::Result<Self> {
        let registers = stopped.registers()?.normalized();
        let legacy = heir.lock().map(|mut it| std::mem::take(&mut *it)).unwrap_or_default();
        Ok(Self {
            registers,
            extended: stopped.extended_state()?.trimmed().to_vec(),
            cpu_nanoseconds,
            unhashed,
            lists_all,
            witnesses: Witnesses::new(memory, registers, legacy.history),
            previous: legacy.hashes,
            changed: Vec::new(),
            unchanged: Vec::new(),
            heir,
            is_whole: true,
        })
    }

    /// For a moment that no earlier one of its stretch can share its registers with.
    pub fn without_pages(stopped: &Stopped, memory: &Memory, nanoseconds: u64) -> io::Result<Self> {
        Self::new(stopped, memory, nanoseconds, (Vec::new(), false), Arc::default())
    }

    pub fn unhashed_pages(&self) -> u64 {
        self.unhashed.iter().map(|span| span.length / PAGE_SIZE).sum()
    }

    /// Takes out the pages that a `fork` of the task freezes, for [`Self::hash_frozen`].
    pub fn take_private(&mut self, task: Task, has_fork_advice: bool) -> io::Result<Vec<Span>> {
        let mappings: Vec<_> = if has_fork_advice {
            let is_copied = |it: &maps::Details| !it.has_flag("dc") && !it.has_flag("wf");
            let all = maps::read_in_detail(task)?.into_iter();
            all.map(|(it, details)| (it.range, !it.shared && is_copied(&details))).collect()
        } else {
            maps::read(task)?.into_iter().map(|it| (it.range, !it.shared)).collect()
        };
        let mut private = Vec::new();
        for span in std::mem::take(&mut self.unhashed) {
            let first = mappings.partition_point(|(range, _)| range.end() <= span.start);
            for (range, is_private) in &mappings[first..] {
                let Some(part) = range.intersection(span) else { break };
                if *is_private { &mut private } else { &mut self.unhashed }.push(part);
            }
        }
        Ok(private)
    }

    /// Hashes all pages that were not taken out. No thread of the task's group may run meanwhile.
    pub fn hash(&mut self, task: Task, memory: &Memory) {
        let spans = std::mem::take(&mut self.unhashed);
        self.hash_from(Some(task), memory, spans);
    }

    /// Hashes `spans` in a copy of the address space. `has_lived` says whether it lasted to the end.
    pub fn hash_frozen(&mut self, copy: &Memory, spans: Vec<Span>, has_lived: impl Fn() -> bool) {
        self.hash_from(None, copy, spans);
        self.is_whole = has_lived();
    }

    fn hash_from(&mut self, task: Option<Task>, memory: &Memory, spans: Vec<Span>) {
        pages::read(task, memory, spans.into_iter().flat_map(pages::each_in), |page, bytes| {
            let hashed = [page.0, page_hash(bytes)];
            let is_changed = self.previous.binary_search(&hashed).is_err();
            self.witnesses.look_at(page, bytes, is_changed);
            if is_changed { &mut self.changed } else { &mut self.unchanged }.push(hashed);
        });
    }

    /// Emits `PageHashes` and the `Point`.
    pub fn emit(mut self, emit: &mut dyn FnMut(&Event)) {
        let (witnesses, history) = self.witnesses.finish();
        // A page that looks the same as last time may have been different in between.
        hashes::emit(&self.changed, emit);
        hashes::emit(&hashes::as_runs(&self.unchanged), emit);
        if !self.is_whole {
            emit(&Event::HashesLost);
        }
        emit(&Event::Point(Point {
            registers: self.registers,
            extended: Bytes(&self.extended),
            witnesses: Pairs::new(&witnesses),
            cpu_nanoseconds: self.cpu_nanoseconds,
        }));
        let mut hashes = Vec::new();
        if self.lists_all {
            hashes = self.unchanged;
            hashes.append(&mut self.changed);
            hashes.sort();
        }
        if let Ok(mut legacy) = self.heir.lock() {
            *legacy = Legacy { history, hashes };
        }
    }
}
