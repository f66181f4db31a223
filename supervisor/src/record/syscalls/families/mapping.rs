//! The calls that change an address space, with the changes that their arguments do not spell out:
//! those of calls that fail part-way, and of mappings that grow down.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::errno::{EFAULT, EINVAL, ENOMEM};
use linux_raw_sys::general::{
    MADV_DONTFORK, MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_REMOVE, MADV_WIPEONFORK,
    MAP_GROWSDOWN, MREMAP_DONTUNMAP, PROT_GROWSDOWN,
};
use rrpage::layout::RESERVED;
use rrpage::record::{kernel_advice, memory_change, reaches_reserved};
use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::syscalls::MemoryCall;
use trace_format::{Addr, Event, Span};

use super::plain::refuse;
use crate::procfs::maps::{self, Details, Mapping};
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, is_replayed};
use crate::record::model::{Thread, Turn};
use crate::record::syscalls::family::{Family, Verdict};

pub struct ChangeMappings {
    kind: MemoryCall,
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
}

impl Family for ChangeMappings {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, range) = (turn.thread(), Span::pages(Addr(call.args[0]), call.args[1]));
        if reaches_reserved(self.kind, &call.args) {
            return Ok(self.judge_reserved(turn, call, range)?);
        }
        if self.kind == MemoryCall::Brk {
            thread
                .slot
                .break_before_call
                .store(thread.space().slot.program_break.load(Relaxed), Relaxed);
        } else if self.kind == MemoryCall::Madvise && call.args[2] as u32 == MADV_FREE {
            call.kernel_args[2] = kernel_advice(call.args[2]);
            return Ok(self.judge_free(turn, call, range)?);
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let (thread, [start, length, third, fourth, ..]) = (&turn.thread(), call.args);
        let (range, failed) = (Span::pages(Addr(start), length), result < 0);
        // The kernel does nothing at all with a range that starts within a page.
        let is_aligned = range.start == range.start.page_down();
        match self.kind {
            MemoryCall::Mmap if !failed && fourth as u32 & MAP_GROWSDOWN != 0 => self
                .spaces
                .stacks()
                .log_room_to_grow(thread, Span::pages(Addr(result as u64), length))?,
            MemoryCall::Mprotect if failed && is_aligned => self.log_protections(thread, range)?,
            MemoryCall::Mprotect if !failed => {
                self.spaces.note_protection(thread, third as u32);
                if third as u32 & PROT_GROWSDOWN != 0 {
                    self.spaces.stacks().log_protection_below(thread, range.start)?;
                }
            }
            MemoryCall::Madvise if matches!(third as u32, MADV_DONTFORK | MADV_WIPEONFORK) => {
                thread.space().slot.has_fork_advice.store(true, Relaxed)
            }
            MemoryCall::Madvise if failed && is_aligned && result != -i64::from(ENOMEM) => {
                if let Some(range) = advised_part(thread, range, third as u32)? {
                    self.journal.log(thread, &Event::Advise { range, advice: third as u32 });
                }
            }
            MemoryCall::Mremap if !failed => {
                let keep_source = fourth as u32 & MREMAP_DONTUNMAP != 0;
                self.spaces.log_move(
                    thread,
                    range,
                    Span::pages(Addr(result as u64), third),
                    keep_source,
                )?
            }
            MemoryCall::Brk if !failed => {
                thread.space().slot.program_break.store(result as u64, Relaxed)
            }
            MemoryCall::Mmap
            | MemoryCall::Munmap
            | MemoryCall::Mprotect
            | MemoryCall::Mremap
            | MemoryCall::Madvise
            | MemoryCall::Brk => {}
        }
        let break_before = Addr(thread.slot.break_before_call.load(Relaxed));
        if let Some(change) = memory_change(self.kind, &call.args, result, break_before) {
            self.spaces.log(thread, &change);
        }
        Ok(())
    }
}

impl ChangeMappings {
    pub fn new(kind: MemoryCall, journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { kind, journal, spaces }
    }

    /// To the program, the recorder's memory is a hole that nothing can be mapped in.
    fn judge_reserved(&self, turn: &mut Turn, call: &Call, range: Span) -> io::Result<Verdict> {
        if range.start != range.start.page_down() {
            return Ok(Verdict::fail(EINVAL));
        }
        Ok(match self.kind {
            MemoryCall::Munmap => {
                let above = Span::between(RESERVED.end(), range.end());
                let below = Span::between(range.start, RESERVED.start);
                for piece in [above, below].into_iter().filter(|piece| piece.length != 0) {
                    if refusable(turn.inject(Sysno::munmap, &[piece.start.0, piece.length]))?
                        .is_err()
                    {
                        return Ok(Verdict::fail(EINVAL));
                    }
                    self.spaces.log(&turn.thread(), &Event::Unmap(piece));
                }
                Verdict::Return(0)
            }
            MemoryCall::Mremap => Verdict::fail(EFAULT),
            MemoryCall::Mmap => refuse(
                &self.journal,
                call,
                ENOMEM,
                "the recorder's own memory lies at that address",
            ),
            MemoryCall::Mprotect | MemoryCall::Madvise | MemoryCall::Brk => Verdict::fail(ENOMEM),
        })
    }

    /// `MADV_FREE` is run as `MADV_DONTNEED`, which would also accept memory that it must refuse.
    fn judge_free(&self, turn: &mut Turn, call: &Call, range: Span) -> io::Result<Verdict> {
        if refusable(turn.inject(Sysno::madvise, &call.args[..3]))? != Err(Errno::INVAL) {
            return Ok(Verdict::Run);
        }
        if let Some(range) = advised_part(&turn.thread(), range, MADV_FREE)? {
            // It fails if the range has holes, having advised the rest.
            refusable(
                turn.inject(Sysno::madvise, &[range.start.0, range.length, MADV_DONTNEED.into()]),
            )?
            .ok();
            self.journal.log(&turn.thread(), &Event::Advise { range, advice: MADV_DONTNEED });
        }
        Ok(Verdict::fail(EINVAL))
    }

    /// Logs what an `mprotect` that failed has left.
    fn log_protections(&self, thread: &Thread, asked: Span) -> io::Result<()> {
        for Mapping { range, protection, .. } in
            maps::read(thread.task())?.into_iter().filter(is_replayed)
        {
            if range.overlaps(asked) {
                let range =
                    Span::between(range.start.max(asked.start), range.end().min(asked.end()));
                self.journal.log(thread, &Event::Protect { range, protection });
            }
        }
        Ok(())
    }
}

/// The start of `range`, up to the mapping at which the kernel gave up on `advice`.
fn advised_part(thread: &Thread, range: Span, advice: u32) -> io::Result<Option<Span>> {
    let accepts = |mapping: &Mapping, details: &Details| {
        let suits = match advice {
            MADV_FREE => mapping.inode == 0,
            MADV_REMOVE => details.has_flag("sh") && details.has_flag("mw"),
            _ => true,
        };
        let locked = details.has_flag("lo") && advice != MADV_DONTNEED_LOCKED;
        suits && !locked && is_replayed(mapping)
    };
    let mappings = maps::read_in_detail(thread.task())?;
    let obstacle =
        mappings.iter().find(|(it, details)| it.range.overlaps(range) && !accepts(it, details));
    let part = obstacle.map(|(obstacle, _)| Span::between(range.start, obstacle.range.start));
    Ok(part.filter(|part| part.length != 0 && part.start == part.start.page_down()))
}
