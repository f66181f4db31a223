//! The calls that change an address space, with the changes that their arguments do not spell out:
//! those of calls that fail part-way, and of mappings that grow down.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::errno::{EFAULT, EINVAL, ENOMEM};
use linux_raw_sys::general::{
    MADV_DONTFORK, MADV_DONTNEED, MADV_FREE, MADV_WIPEONFORK, MAP_FIXED, MAP_GROWSDOWN,
    MREMAP_DONTUNMAP, MREMAP_FIXED, PROT_GROWSDOWN, PROT_WRITE,
};
use rrpage::layout::RESERVED;
use rrpage::record::{kernel_advice, memory_change, reaches_reserved};
use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::syscalls::MemoryCall;
use trace_format::{Addr, Event, Span};

use super::plain::refuse;
use super::remap::SplitRemap;
use crate::faults;
use crate::procfs::maps;
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, is_replayed};
use crate::record::model::{Thread, Turn};
use crate::record::pending::Pending;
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
        if let Some(copy) = self.prepare_growth(&thread, call, range)? {
            return Ok(Verdict::Await(copy));
        }
        self.withdraw_detours(turn, call, range)?;
        match self.kind {
            MemoryCall::Brk => {
                let program_break = thread.space().slot.program_break.load(Relaxed);
                thread.slot.break_before_call.store(program_break, Relaxed);
            }
            MemoryCall::Madvise if call.args[2] as u32 == MADV_FREE => {
                call.kernel_args[2] = kernel_advice(call.args[2]);
                return Ok(self.judge_free(turn, call)?);
            }
            MemoryCall::Munmap => self.spaces.release(turn, range)?,
            MemoryCall::Mmap if call.args[3] as u32 & MAP_FIXED != 0 => {
                self.spaces.release(turn, range)?
            }
            MemoryCall::Mremap if thread.space().slot.may_be_split.load(Relaxed) => {
                return self.judge_remap(turn, call);
            }
            _ => {}
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let thread = &turn.thread();
        let break_before = Addr(thread.slot.break_before_call.load(Relaxed));
        if let Some(change) = memory_change(self.kind, &call.args, result, break_before) {
            self.spaces.log(thread, &change)?;
            if let Event::Advise { range, advice: MADV_DONTNEED } = change {
                self.spaces.patch_again(thread, range)?;
            }
        }
        match u64::try_from(result) {
            Ok(result) => self.log_success(thread, call, Addr(result))?,
            Err(_) => self.log_failure(turn, call, -result as u32)?,
        }
        if self.kind == MemoryCall::Madvise
            && matches!(call.args[2] as u32, MADV_DONTFORK | MADV_WIPEONFORK)
        {
            thread.space().slot.has_fork_advice.store(true, Relaxed);
        }
        Ok(())
    }
}

impl ChangeMappings {
    pub fn new(kind: MemoryCall, journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { kind, journal, spaces }
    }

    /// For an `mremap` that is to show more of a file.
    fn prepare_growth(
        &self,
        thread: &Thread,
        call: &Call,
        old: Span,
    ) -> io::Result<Option<Pending>> {
        let more = Addr(call.args[2]).page_up().0.saturating_sub(old.length);
        if self.kind != MemoryCall::Mremap || more == 0 || old.start != old.start.page_down() {
            return Ok(None);
        }
        match self.spaces.views().at(&thread.space(), old.start) {
            Some(view) if old.end() <= view.range.end() => {
                self.spaces.copies().prepare_growth(thread, &view, old.end(), more)
            }
            _ => Ok(None),
        }
    }

    fn withdraw_detours(&self, turn: &mut Turn, call: &Call, range: Span) -> io::Result<()> {
        let (sites, [start, _, third, flags, target, _]) = (self.spaces.sites(), call.args);
        match self.kind {
            MemoryCall::Brk => Ok(()),
            MemoryCall::Mmap if start == 0 => Ok(()),
            MemoryCall::Mmap | MemoryCall::Munmap => sites.withdraw(turn, range, false),
            MemoryCall::Madvise => sites.withdraw(turn, range, true),
            MemoryCall::Mprotect => {
                let is_writable = third as u32 & PROT_WRITE != 0;
                if is_writable {
                    self.spaces.views().note_writable(&turn.thread().space(), range);
                }
                sites.withdraw(turn, range, is_writable)
            }
            MemoryCall::Mremap => {
                let place = if flags as u32 & MREMAP_FIXED != 0 { target } else { start };
                sites.withdraw(turn, Span::pages(Addr(place), third), false)?;
                sites.withdraw(turn, range, true)?;
                sites.lift_time_stamp_traps(&turn.thread(), range)
            }
        }
    }

    fn log_success(&self, thread: &Rc<Thread>, call: &Call, result: Addr) -> io::Result<()> {
        let [start, length, third, flags, ..] = call.args;
        let (range, stacks) = (Span::pages(Addr(start), length), self.spaces.stacks());
        match self.kind {
            MemoryCall::Mmap if flags as u32 & MAP_GROWSDOWN != 0 => {
                stacks.log_room_to_grow(thread, Span::pages(result, length))
            }
            MemoryCall::Mprotect => {
                self.spaces.note_protection(thread, third as u32);
                if third as u32 & PROT_GROWSDOWN != 0 {
                    stacks.log_protection_below(thread, range.start)?;
                }
                if third as u32 & PROT_WRITE != 0 && self.spaces.locks_memory(thread) {
                    self.spaces.log_private_copies(thread, range)?;
                }
                self.spaces.log_implied_exec(thread, range)
            }
            MemoryCall::Mremap => {
                let keep_source = flags as u32 & MREMAP_DONTUNMAP != 0;
                self.spaces.log_move(thread, range, Span::pages(result, third), keep_source)
            }
            MemoryCall::Brk => {
                let old = thread.space().slot.program_break.swap(result.0, Relaxed);
                let grown = Span::between(Addr(old).page_up(), result.page_up());
                self.spaces.log_implied_exec(thread, grown)
            }
            MemoryCall::Mmap | MemoryCall::Munmap | MemoryCall::Madvise => Ok(()),
        }
    }

    /// Asks the kernel what a failed call has done all the same.
    fn log_failure(&self, turn: &mut Turn, call: &Call, errno: u32) -> io::Result<()> {
        let (thread, [start, length, third, flags, target, _]) = (&turn.thread(), call.args);
        let range = Span::pages(Addr(start), length);
        match self.kind {
            MemoryCall::Mmap if flags as u32 & MAP_FIXED != 0 => {
                self.spaces.log_holes(thread, range)
            }
            MemoryCall::Mremap if flags as u32 & MREMAP_FIXED != 0 => {
                self.spaces.log_holes(thread, Span::pages(Addr(target), third))?;
                self.spaces.log_holes(thread, range)
            }
            MemoryCall::Mprotect => self.spaces.log_protections(thread, range),
            MemoryCall::Madvise if errno != ENOMEM => {
                let advice = kernel_advice(third);
                let Span { start, length } = accepting_part(turn, call, advice)?;
                let args = [start.0, length, advice, 0, 0, 0];
                let advised = memory_change(self.kind, &args, 0, Addr::NULL);
                advised.map_or(Ok(()), |advised| self.spaces.log(thread, &advised))
            }
            _ => Ok(()),
        }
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
                    self.spaces.log(&turn.thread(), &Event::Unmap(piece))?;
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
    fn judge_free(&self, turn: &mut Turn, call: &Call) -> io::Result<Verdict> {
        if refusable(turn.inject(Sysno::madvise, &call.args[..3]))? != Err(Errno::INVAL) {
            return Ok(Verdict::Run);
        }
        let range = accepting_part(turn, call, MADV_FREE.into())?;
        if range.length != 0 {
            // It fails if the range has holes, having advised the rest.
            let args = [range.start.0, range.length, MADV_DONTNEED.into()];
            refusable(turn.inject(Sysno::madvise, &args))?.ok();
            self.journal.log(&turn.thread(), &Event::Advise { range, advice: MADV_DONTNEED });
        }
        Ok(Verdict::fail(EINVAL))
    }

    fn judge_remap(&mut self, turn: &mut Turn, call: &Call) -> Result<Verdict> {
        let Some(remap) = SplitRemap::of(turn.task(), &call.args)? else { return Ok(Verdict::Run) };
        let moved = refusable(faults::as_one(|| remap.run(turn)))?;
        let result = moved.map_or_else(|it| -i64::from(it.raw_os_error()), |to| to.0 as i64);
        turn.thread().undo.note_result(call, result);
        self.after(turn, call, result)?;
        Ok(Verdict::Return(result))
    }
}

/// The start of a failed `madvise`'s range, up to the mapping at which the kernel gave up. Advice can
/// be repeated to no further effect, so each mapping is asked again.
fn accepting_part(turn: &mut Turn, call: &Call, advice: u64) -> io::Result<Span> {
    let [start, length, ..] = call.args;
    let (range, mut end) = (Span::pages(Addr(start), length), Addr(start));
    // The kernel does nothing at all with a range that starts within a page, or wraps around.
    if range.start == range.start.page_down() && start.checked_add(range.length).is_some() {
        for mapping in maps::read(turn.task())? {
            let Some(part) = mapping.range.intersection(range) else { continue };
            let args = [part.start.0, part.length, advice];
            if !is_replayed(&mapping) || refusable(turn.inject(Sysno::madvise, &args))?.is_err() {
                break;
            }
            end = part.end();
        }
    }
    Ok(Span::between(range.start, end))
}

/// `mlock` and `MADV_POPULATE_WRITE`.
pub struct Populate(pub Rc<AddressSpaces>);

impl Family for Populate {
    fn after(&mut self, turn: &mut Turn, call: &Call, _: i64) -> Result<()> {
        let (thread, start) = (&turn.thread(), Addr(call.args[0]));
        let end = Span { start, length: call.args[1] }.end();
        self.0.note_locking(thread);
        Ok(self.0.log_private_copies(thread, Span::between(start.page_down(), end.page_up()))?)
    }
}

/// `personality`, where it may make all that is readable executable.
pub struct ReadImpliesExec(pub Rc<AddressSpaces>);

impl Family for ReadImpliesExec {
    fn after(&mut self, turn: &mut Turn, call: &Call, _: i64) -> Result<()> {
        const QUERY: u32 = u32::MAX;
        if call.args[0] as u32 != QUERY {
            self.0.note_read_implies_exec(&turn.thread());
        }
        Ok(())
    }
}
