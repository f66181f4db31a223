//! Changes to an address space that a call's arguments do not spell out: calls that fail part-way,
//! mappings that grow down, and what a fork leaves out.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use linux_raw_sys::errno::{EINVAL, ENOMEM};
use linux_raw_sys::general::{
    MADV_DONTFORK, MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_REMOVE, MADV_WIPEONFORK,
    MAP_GROWSDOWN, PROT_GROWSDOWN, RLIMIT_STACK,
};
use rrpage::layout::RESERVED;
use syscalls::Sysno;
use trace_format::syscalls::Handler;
use trace_format::{Addr, Backing, Event, Span};

use super::snapshot::LARGEST_STACK;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::record::syscall::{Call, Verdict};
use crate::tracee::maps::{self, Details, Mapping};

impl Recorder {
    pub fn log_irregular_change(
        &mut self,
        thread: &Thread,
        call: &Call,
        result: i64,
    ) -> Result<()> {
        let [start, length, third, fourth, ..] = call.args;
        let (range, failed) = (Span::pages(Addr(start), length), result < 0);
        match call.row.handler() {
            Handler::Mmap if !failed && fourth as u32 & MAP_GROWSDOWN != 0 => {
                self.log_room_to_grow(thread, Span::pages(Addr(result as u64), length))?
            }
            _ if range.start != range.start.page_down() => {}
            Handler::Mprotect if failed => self.log_protections(thread, range)?,
            Handler::Mprotect if third as u32 & PROT_GROWSDOWN != 0 => {
                self.log_protection_below(thread, range.start)?
            }
            Handler::Madvise if matches!(third as u32, MADV_DONTFORK | MADV_WIPEONFORK) => {
                thread.space.slot.has_fork_advice.store(true, Relaxed)
            }
            Handler::Madvise if failed && result != -i64::from(ENOMEM) => {
                if let Some(range) = advised_part(thread, range, third as u32)? {
                    self.journal.log(thread, &Event::Advise { range, advice: third as u32 });
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// `MADV_FREE` is run as `MADV_DONTNEED`, which would also accept memory that it must refuse.
    pub fn judge_free(&mut self, thread: &Thread, call: &Call) -> Result<Verdict> {
        let tried = thread.task.inject(Sysno::madvise, &call.args[..3]);
        if !tried.is_err_and(|error| error.raw_os_error() == Some(EINVAL as i32)) {
            return Ok(Verdict::Run);
        }
        let range = Span::pages(Addr(call.args[0]), call.args[1]);
        if let Some(range) = advised_part(thread, range, MADV_FREE)? {
            // It fails if the range has holes, having advised the rest.
            let _ = thread
                .task
                .inject(Sysno::madvise, &[range.start.0, range.length, MADV_DONTNEED.into()]);
            self.journal.log(thread, &Event::Advise { range, advice: MADV_DONTNEED });
        }
        Ok(Verdict::fail(EINVAL))
    }

    fn log_protections(&mut self, thread: &Thread, asked: Span) -> Result<()> {
        for Mapping { range, protection, .. } in
            maps::read(thread.task)?.into_iter().filter(is_replayed)
        {
            if range.overlaps(asked) {
                let range =
                    Span::between(range.start.max(asked.start), range.end().min(asked.end()));
                self.journal.log(thread, &Event::Protect { range, protection });
            }
        }
        Ok(())
    }

    /// `PROT_GROWSDOWN` extends a change to the mapping's start, and so to all that it grows into.
    fn log_protection_below(&mut self, thread: &Thread, address: Addr) -> Result<()> {
        let mappings = maps::read(thread.task)?;
        let Some(changed) = mappings.iter().find(|it| it.range.contains(address)) else {
            return Ok(());
        };
        let is_lowest = !mappings.iter().any(|it| it.range.end() == changed.range.start);
        let stack =
            thread.space.layout.borrow().stack.filter(|it| is_lowest && it.contains(address));
        let range = Span::between(stack.unwrap_or(changed.range).start, address);
        if range.length != 0 {
            self.journal.log(thread, &Event::Protect { range, protection: changed.protection });
        }
        Ok(())
    }

    /// Nothing grows in replay, so all that a mapping may grow into is mapped from the start.
    fn log_room_to_grow(&mut self, thread: &Thread, mapped: Span) -> Result<()> {
        let mappings = maps::read(thread.task)?;
        let Some(own) = mappings.iter().position(|it| it.range.overlaps(mapped)) else {
            return Ok(());
        };
        let below = mappings[..own].last().map_or(Addr::NULL, |below| below.range.end());
        let limit = thread.task.soft_limit(RLIMIT_STACK)?.min(LARGEST_STACK);
        let start =
            Addr(mapped.end().0.saturating_sub(limit)).page_up().max(below).max(maps::LOWEST);
        let (range, protection) =
            (Span::between(start, mappings[own].range.start), mappings[own].protection);
        if range.length != 0 && !range.overlaps(RESERVED) {
            self.journal.log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
        }
        Ok(())
    }

    /// Replay's fork copies everything, so what the real one dropped or wiped is logged.
    pub fn log_fork_advice(&mut self, parent: &Thread, child: &Thread) -> Result<()> {
        if !parent.space.slot.has_fork_advice.load(Relaxed) {
            return Ok(());
        }
        for (mapping, details) in maps::read_in_detail(parent.task)? {
            let Mapping { range, protection, .. } = mapping;
            if is_replayed(&mapping) && details.has_flag("dc") {
                self.journal.log(child, &Event::Unmap(range));
                child.space.remove_views(range);
            } else if details.has_flag("wf") {
                self.journal.log(child, &Event::Map { range, protection, backing: Backing::Zeros });
            }
        }
        Ok(())
    }
}

/// Replay lacks the recorder's own memory, and the kernel's data for the vDSO.
pub fn is_replayed(mapping: &Mapping) -> bool {
    let is_kernels =
        mapping.name.to_str().is_some_and(|name| name.starts_with("[v") && name != "[vdso]");
    !is_kernels && !mapping.range.overlaps(RESERVED)
}

/// The start of `range`, up to the mapping at which the kernel gave up on `advice`.
fn advised_part(thread: &Thread, range: Span, advice: u32) -> Result<Option<Span>> {
    let accepts = |mapping: &Mapping, details: &Details| {
        let suits = match advice {
            MADV_FREE => mapping.inode == 0,
            MADV_REMOVE => details.has_flag("sh") && details.has_flag("mw"),
            _ => true,
        };
        let locked = details.has_flag("lo") && advice != MADV_DONTNEED_LOCKED;
        suits && !locked && is_replayed(mapping)
    };
    let mappings = maps::read_in_detail(thread.task)?;
    let obstacle =
        mappings.iter().find(|(it, details)| it.range.overlaps(range) && !accepts(it, details));
    let part = obstacle.map(|(obstacle, _)| Span::between(range.start, obstacle.range.start));
    Ok(part.filter(|part| part.length != 0 && part.start == part.start.page_down()))
}
