//! Stops partway through a `rep movs` or a `rep stos`, where that sets off a watchpoint.
//!
//! Such an instruction can fill a whole array, and natively a watchpoint stops it near the watched
//! bytes. But a moment of the timeline is never inside an instruction. So the timeline stays just
//! before it, and the client is shown a copy in which some of the repetitions are done. The next
//! request drops the copy, and takes into account how far it had got.

use std::ops::Range;

use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use trace_format::{Addr, Registers, Span, ThreadId};

use super::inspect::read_memory;
use super::run::{Leg, Run};
use super::stop::{Direction, Motion, StopReason};
use super::traps::Traps;
use super::travel;
use crate::executor::{Access, Reason, Request, Watchpoint};
use crate::replay::{Checkpoint, Replayer};

/// Within this many bytes of an end of the instruction's work, the stop is at that end. A CPU too
/// reports a watchpoint some bytes late.
const NEAR: u64 = 256;
const DIRECTION_FLAG: u64 = 1 << 10;

/// A copy of the replay that stands partway through its next instruction.
pub struct Partway {
    before: Checkpoint,
    repetitions: u64,
}

impl Partway {
    /// It returns `None`, and changes nothing, if the instruction faults before then.
    pub fn enter(replayer: &mut Replayer, repetitions: u64) -> Result<Option<Self>> {
        let (before, id) = (replayer.checkpoint()?, replayer.processes().current_id());
        let (thread, _) = replayer.divert(id)?;
        let Registers { rip, rcx, .. } = thread.registers;
        thread.registers.rcx = repetitions;
        let outcome = replayer.run_diverted(Request { budget: Some(1), ..Request::default() });
        if !matches!(outcome, Ok(ref outcome) if outcome.reason == Reason::Budget) {
            return replayer.restore(&before).and(outcome).map(|_| None);
        }
        let registers = &mut replayer.divert(id)?.0.registers;
        (registers.rip, registers.rcx) = (rip, rcx - repetitions);
        Ok(Some(Self { before, repetitions }))
    }

    /// Goes back to just before the instruction, and returns how many repetitions were done.
    pub fn leave(self, replayer: &mut Replayer) -> Result<u64> {
        replayer.restore(&self.before).map(|()| self.repetitions)
    }
}

/// A stop, and how many repetitions of the next instruction are to be shown as done, if any.
pub type Shown = (StopReason, Option<u64>);

/// Carries out as much of a request as lies within the next instruction, of which `done` repetitions
/// were shown. If that gives no stop, the run is at the end of the instruction that it is heading for.
pub fn resume(
    run: &mut Run,
    traps: &Traps,
    (direction, motion): (Direction, Motion),
    done: u64,
) -> Result<Option<Shown>> {
    let Some(string) = StringInstruction::next(run) else { return Ok(None) };
    let hit = string.next_hit(traps, direction, done);
    if let Some((watchpoint, Some(repetitions))) = hit {
        return Ok(Some((StopReason::Watchpoint(watchpoint), Some(repetitions))));
    }
    if direction == Direction::Forward {
        run_one(run)?;
    }
    let reason = match hit {
        Some((watchpoint, _)) => Some(StopReason::Watchpoint(watchpoint)),
        None if motion == Motion::Step(string.thread) => Some(StopReason::Step),
        None => traps.breakpoints().contains(&run.ip()?).then_some(StopReason::Breakpoint),
    };
    Ok(reason.map(|reason| (reason, None)))
}

/// Moves a stop for a watchpoint into the instruction that set it off, if that is a long one.
pub fn refine(
    run: &mut Run,
    traps: &Traps,
    direction: Direction,
    hit: Watchpoint,
) -> Result<Shown> {
    let whole = (StopReason::Watchpoint(hit), None);
    let is_forward = direction == Direction::Forward;
    if is_forward {
        if !may_have_run_on(run, hit) {
            return Ok(whole);
        }
        travel::go_back_one(run)?;
    }
    let done = if is_forward { 0 } else { u64::MAX };
    match StringInstruction::next(run).and_then(|it| it.next_hit(traps, direction, done)) {
        Some((first, Some(repetitions))) => Ok((StopReason::Watchpoint(first), Some(repetitions))),
        _ if is_forward => run_one(run).map(|()| whole),
        _ => Ok(whole),
    }
}

fn run_one(run: &mut Run) -> Result<()> {
    run.count(Traps::NONE, Leg { budget: Some(1), ..Leg::default() }).map(drop)
}

/// A cheap test of whether the last instruction was a repeated one that went far past `hit`.
fn may_have_run_on(run: &Run, hit: Watchpoint) -> bool {
    let Ok((thread, space)) = run.replayer().processes().current() else { return false };
    let (registers, mut code) = (thread.registers, [0; 3]);
    read_memory(space, registers.ip() - 3, &mut code);
    let is_string =
        matches!(code, [0xf3, _, 0xa4 | 0xa5 | 0xaa | 0xab] | [_, 0xf3, 0xa4 | 0xa5 | 0xaa | 0xab]);
    let is_past = |pointer| Addr(pointer) > hit.range.end() + NEAR;
    run.is_ours()
        && !run.now().is_between_events()
        && is_string
        && registers.rcx == 0
        && (is_past(registers.rdi) || hit.access != Access::Write && is_past(registers.rsi))
}

/// A `rep movs` or a `rep stos` that is about to run upward through memory.
struct StringInstruction {
    thread: ThreadId,
    /// The bytes that each repetition moves.
    size: u64,
    written: Span,
    read: Option<Span>,
}

impl StringInstruction {
    fn next(run: &mut Run) -> Option<Self> {
        use Mnemonic::*;
        let is_about_to_run = run.is_ours() && run.next_event().ok()?.event().is_stop();
        let (processes, mut code) = (run.replayer().processes(), [0; 15]);
        let (thread, space) = processes.current().ok()?;
        let Registers { rdi, rsi, rcx, eflags, .. } = thread.registers;
        read_memory(space, run.ip().ok()?, &mut code);
        let instruction = Decoder::new(64, &code, DecoderOptions::NONE).decode();
        let reads = match instruction.mnemonic() {
            Movsb | Movsw | Movsd | Movsq => true,
            Stosb | Stosw | Stosd | Stosq => false,
            _ => return None,
        };
        let repeats = instruction.is_string_instruction() && instruction.has_rep_prefix();
        (is_about_to_run && repeats && eflags & DIRECTION_FLAG == 0).then_some(())?;
        let size = instruction.memory_size().size() as u64;
        let length = rcx.checked_mul(size)?;
        let [written, read] = [rdi, rsi].map(|start| Span { start: Addr(start), length });
        Some(Self { thread: processes.current_id(), size, written, read: reads.then_some(read) })
    }

    /// The first watchpoint that is set off from `done` repetitions on, going this way. With it comes
    /// the number of repetitions to stop at, unless that is near the end of the instruction.
    fn next_hit(
        &self,
        traps: &Traps,
        direction: Direction,
        done: u64,
    ) -> Option<(Watchpoint, Option<u64>)> {
        let touches = traps.watchpoints().iter().flat_map(|&watchpoint| {
            let written = Some(self.written).filter(|_| watchpoint.access != Access::Read);
            let read = self.read.filter(|_| watchpoint.access != Access::Write);
            let spans = written.into_iter().chain(read);
            spans.filter_map(move |span| Some((watchpoint, self.repetitions(span, watchpoint)?)))
        });
        let (watchpoint, stop, left) = match direction {
            Direction::Forward => {
                let ends = touches.map(|(watchpoint, touch)| (watchpoint, touch.end));
                let (watchpoint, end) = ends.filter(|it| it.1 > done).min_by_key(|it| it.1)?;
                (watchpoint, end, self.written.length - end * self.size)
            }
            Direction::Backward => {
                let starts = touches.map(|(watchpoint, touch)| (watchpoint, touch.start));
                let (watchpoint, start) = starts.filter(|it| it.1 < done).max_by_key(|it| it.1)?;
                (watchpoint, start, start * self.size)
            }
        };
        Some((watchpoint, (left > NEAR).then_some(stop)))
    }

    /// Which repetitions touch watched bytes, as they pass through `span`.
    fn repetitions(&self, span: Span, Watchpoint { range, .. }: Watchpoint) -> Option<Range<u64>> {
        span.overlaps(range).then(|| {
            let (first, end) = (range.start.max(span.start), range.end().min(span.end()));
            (first - span.start) / self.size..(end - span.start).div_ceil(self.size)
        })
    }
}
