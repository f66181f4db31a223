//! Effects: what the kernel did while a thread stood still. Changes to mappings are `rrpage`'s job.

use std::os::unix::fs::FileExt;
use std::rc::Rc;

use anyhow::{Result, ensure};
use linux_raw_sys::general::{
    MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE, MADV_REMOVE,
};
use rrpage::layout::RESERVED;
use trace_format::{Addr, Bytes, Detour, Event, Instruction, Span, Stream};

use super::error::senseless;
use super::host::KERNEL_SPACE;
use super::patches::Patches;
use super::threads::{Thread, check_state};
use super::{Replayer, objects};
use crate::tracee::ExtendedState;

const EVERYWHERE: Span = Span::between(Addr::NULL, KERNEL_SPACE);

/// Enough for 64 GiB of pages with no two neighbours.
const MAX_PAGE_HASHES: usize = 1 << 24;

/// Advice that acts at once and alike every time. `MADV_FREE` does not, and advice about `fork`
/// would spoil checkpoints.
const REPLAYABLE_ADVICE: [u32; 5] =
    [MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_REMOVE, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE];

fn span(start: Addr, bytes: Bytes) -> Span {
    Span { start, length: bytes.0.len() as u64 }
}

/// The memory of the current thread that an event reads or changes.
#[inline(always)]
pub fn ranges(event: &Event) -> [Option<Span>; 2] {
    match *event {
        Event::Write { address, bytes } | Event::Poke { address, bytes } => {
            [Some(span(address, bytes)), None]
        }
        Event::Output { address, length, .. } => [Some(Span { start: address, length }), None],
        Event::Map { range, .. }
        | Event::Unmap(range)
        | Event::Protect { range, .. }
        | Event::Advise { range, .. } => [Some(range), None],
        Event::Remap { from, to, .. } => [Some(from), Some(to)],
        Event::Detour(Detour { address, jump, stub, code, .. }) => {
            [Some(span(address, jump)), Some(span(stub, code))]
        }
        _ => [None, None],
    }
}

/// Whether an event keeps to what is the program's.
#[inline(always)]
pub fn is_allowed(event: &Event) -> bool {
    if let Event::Advise { advice, .. } = event
        && !REPLAYABLE_ADVICE.contains(advice)
    {
        return false;
    }
    let is_its_own = |range: Span| {
        !range.overlaps(RESERVED) && !RESERVED.contains(range.start) && range.end() <= KERNEL_SPACE
    };
    let [first, second] = ranges(event);
    first.is_none_or(is_its_own) && second.is_none_or(is_its_own)
}

pub fn check_ranges(event: &Event) -> Result<()> {
    match ranges(event) {
        [Some(Span { start, length }), _] if !is_allowed(event) => Err(senseless(format_args!(
            "an event on {length} bytes at {start} is not one that a program could cause"
        ))),
        _ => Ok(()),
    }
}

impl Replayer {
    pub(super) fn apply(&mut self, event: &Event) -> Result<()> {
        match *event {
            Event::Switch(thread) => self.state.current = thread,
            Event::Return(result) => self.current()?.0.registers.rax = result as u64,
            Event::Write { address, bytes } => {
                let written = self.current()?.1.host()?.task().write(address, bytes.0);
                written.map_err(|error| unwritable(address, error))?;
            }
            Event::Output { stream, address, length, digest } => {
                self.output(stream, Span { start: address, length }, digest)?;
            }
            Event::OutputCopy { stream, bytes } => self.repeat(stream, bytes.0),
            Event::Poke { address, bytes } => {
                self.poke(address, bytes)?;
                if let [Instruction::CPUID_TRAP, rest @ ..] = bytes.0
                    && let [] | [0xa2] | [0x01, 0xd0] = rest
                {
                    let rest = if rest.is_empty() { &[0xa2] } else { rest };
                    Rc::make_mut(&mut self.current()?.1.patches).add_trap(address, rest);
                }
            }
            Event::Detour(ref detour) => self.detour(detour)?,

            Event::Object { id, size, stored, path } => {
                self.state.objects.add(&self.trace, id, size, stored, path.0)?;
            }
            Event::ObjectWrite { id, offset, bytes } => {
                let written = self.state.objects.file(id, true)?.write_all_at(bytes.0, offset);
                written.map_err(|error| senseless(format_args!("object {}: {error}", id.0)))?;
                self.invalidate_views();
            }
            Event::ObjectResize { id, size } => {
                objects::resize(self.state.objects.file(id, true)?, size)?;
                self.invalidate_views();
            }
            Event::ObjectRetire(id) => self.state.objects.retire(id),

            Event::SetRegisters { registers, extended } => {
                let area = (!extended.0.is_empty()).then(|| self.relayout.apply(extended.0));
                let (thread, space) = self.current()?;
                let mut new = Thread { registers: registers.normalized(), ..thread.clone() };
                if let Some(area) = area {
                    new.extended = ExtendedState::from_area(area).into();
                }
                check_state(space, &new)?;
                *thread = new;
            }
            Event::Spawn(ref spawn) => self.spawn(spawn)?,
            Event::Exec(ref exec) => self.exec(exec)?,
            Event::Exit { .. } => self.exit()?,
            Event::ThreadName(name) => self.current()?.0.rename(name.0),
            Event::BindToCore { core, identity } => self.bind_to_core(core as usize, identity)?,
            Event::End { early: Some(why) } => {
                let why = why.replace(char::is_control, "?");
                let note =
                    format!("backspin: the recording ends here, before the program did: {why}\n");
                self.repeat(Stream::Stderr, note.as_bytes());
            }
            Event::Signal { .. }
            | Event::Clock(_)
            | Event::End { .. }
            | Event::Chaos { .. }
            | Event::Delay(_) => {}
            Event::PageHashes(pairs) => {
                let count = self.state.page_hashes.count() + pairs.iter().len();
                ensure!(count <= MAX_PAGE_HASHES, senseless("a point has too many hashes"));
                self.state.page_hashes.extend(pairs);
            }
            Event::Branches(count) => self.state.branches = Some(count),
            Event::Checksum => self.verify_checksum()?,

            Event::Map { .. }
            | Event::Unmap(_)
            | Event::Protect { .. }
            | Event::Advise { .. }
            | Event::Remap { .. } => unreachable!("it starts a batch"),
            Event::Enter(_) | Event::Instruction { .. } | Event::Fault { .. } | Event::Point(_) => {
                unreachable!("it is a stop")
            }
        }
        Ok(())
    }

    fn poke(&mut self, address: Addr, bytes: Bytes) -> Result<()> {
        let (_, space) = self.current()?;
        space.invalidate(span(address, bytes));
        space.host()?.memory.poke(address, bytes.0).map_err(|error| unwritable(address, error))
    }

    fn detour(&mut self, detour: &Detour) -> Result<()> {
        let length = detour.jump.0.len();
        ensure!(
            length == detour.original.0.len() && length <= Patches::MAX_LENGTH,
            senseless(format_args!("the detour at {} has a bad length", detour.address))
        );
        self.poke(detour.stub, detour.code)?;
        self.poke(detour.address, detour.jump)?;
        Rc::make_mut(&mut self.current()?.1.patches).add_detour(detour);
        Ok(())
    }

    /// An object has changed, and any address space may show it anywhere.
    fn invalidate_views(&mut self) {
        self.state.spaces.values_mut().for_each(|space| space.invalidate(EVERYWHERE));
    }
}

fn unwritable(address: Addr, error: std::io::Error) -> anyhow::Error {
    senseless(format_args!("an event writes to {address}, which fails: {error}"))
}
