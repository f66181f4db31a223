//! What the kernel knew of a process, as far as its events show that. Replay needs none of it, but a
//! debugger does.

use std::collections::BTreeMap;
use std::sync::Arc;

use linux_raw_sys::general::{MADV_DODUMP, MADV_DONTDUMP};
use syscalls::Sysno;
use trace_format::{Addr, Call, ProcessPast, Span};

#[derive(Clone, Default)]
pub struct ProcessFacts {
    pub parent_pid: Option<i32>,
    /// The index of the `Exec` or the `Spawn` with which its present program began.
    pub start: u64,
    /// Whether that was an `exec` which a recorded program made.
    pub began_with_exec: bool,
    /// A zero byte follows each argument.
    pub arguments: Arc<[u8]>,
    /// What `brk` has given it.
    pub heap: Option<Span>,
    /// The memory that it wants left out of a core file.
    pub undumped: Vec<Span>,
    /// The latest answer to each call that asks for one of its ids, such as `getuid`.
    pub ids: BTreeMap<Sysno, i64>,
}

impl ProcessFacts {
    /// After the `Exec` at `start`. `old` are those of the process's last program, if it had one.
    pub fn after_exec(old: Option<Self>, start: u64, arguments: &[u8]) -> Self {
        Self {
            start,
            began_with_exec: old.is_some(),
            arguments: arguments.into(),
            heap: None,
            undumped: Vec::new(),
            ..old.unwrap_or_default()
        }
    }

    /// Those of a child that the `Spawn` at `start` has made.
    pub fn for_child(&self, start: u64, own_pid: i32) -> Self {
        Self { parent_pid: Some(own_pid), start, began_with_exec: false, ..self.clone() }
    }

    /// Takes over what a snapshot says. `start` is the index that stands for `past.start`.
    pub fn resume(&mut self, past: &ProcessPast, start: u64) {
        (self.parent_pid, self.start) = (past.parent_pid, start);
        (self.began_with_exec, self.heap) = (past.began_with_exec, past.heap);
        self.undumped =
            past.undumped.iter().map(|(start, length)| Span { start, length }).collect();
        let answer = |(number, id): (Addr, u64)| Some((Sysno::new(number.0 as usize)?, id as i64));
        self.ids = past.ids.iter().filter_map(answer).collect();
    }

    /// Whether [`Self::note_call`] has any use for a call with this number.
    #[inline]
    pub fn cares_for(number: u32) -> bool {
        use Sysno::*;
        let call = Sysno::new(number as usize);
        matches!(
            call,
            Some(brk | madvise | getuid | geteuid | getgid | getegid | getppid | getpgrp)
        )
    }

    pub fn note_call(&mut self, call: &Call, result: i64) {
        let known = Sysno::new(call.number as usize).filter(|_| Self::cares_for(call.number));
        match (known.filter(|_| result >= 0), &call.args[..]) {
            (Some(Sysno::brk), _) => {
                let end = Addr(result as u64);
                self.heap = Some(Span::between(self.heap.map_or(end, |heap| heap.start), end));
            }
            (Some(Sysno::madvise), &[start, length, advice])
                if [MADV_DONTDUMP, MADV_DODUMP].contains(&(advice as u32)) =>
            {
                let range = Span::pages(Addr(start), length);
                self.vacate(range);
                self.undumped.extend((advice as u32 == MADV_DONTDUMP).then_some(range));
            }
            (Some(Sysno::madvise) | None, _) => {}
            (Some(asks_for_id), _) => drop(self.ids.insert(asks_for_id, result)),
        }
    }

    /// Notes that what was mapped at `hole` is gone.
    pub fn vacate(&mut self, hole: Span) {
        if self.undumped.iter().any(|span| span.overlaps(hole)) {
            let pieces = |span: &Span| {
                let before = Span::between(span.start, span.end().min(hole.start));
                [before, Span::between(span.start.max(hole.end()), span.end())]
            };
            let pieces = self.undumped.iter().flat_map(pieces);
            self.undumped = pieces.filter(|piece| piece.length > 0).collect();
        }
    }
}
