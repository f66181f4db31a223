//! Reaching an earlier moment: restore a checkpoint, and run forward with no traps.

use anyhow::{Result, ensure};
use rrpage::layout::ENTRY;

use super::run::{Leg, Run};
use super::stop::StopReason;
use super::timeline::Moment;
use super::traps::Traps;
use crate::executor::{OnHit, Reason};
use crate::tracee::Signal;

/// One step back is usually followed by more. So a journey leaves a checkpoint each time that this
/// share of it remains, until only a few events or instructions do.
const SHARE: u64 = 32;
const FEW_EVENTS: u64 = 32;
const FEW_INSTRUCTIONS: u64 = 128;

/// Each hit costs ptrace stops, so a search changes its tactics after this many.
pub const PATIENCE: u32 = 8;

/// What a re-run up to the present showed of the traps.
pub enum Seen {
    Unknown,
    /// No trap was hit since this moment, which has a checkpoint.
    NothingSince(Moment),
    LastHit(Moment, StopReason),
}

/// Where to leave the next checkpoint on the way between two counts.
fn waypoint(from: u64, to: u64, few: u64) -> Option<u64> {
    let distance = to.saturating_sub(from);
    (distance > 2 * few).then(|| to - few.max(distance / SHARE))
}

/// Goes back to a moment that is measured from the checkpoint before it.
pub fn go_to(run: &mut Run, goal: Moment) -> Result<()> {
    run.rewind(goal)?;
    approach_event(run, goal.index)?;
    while let Some(count) = waypoint(run.now().count, goal.count, FEW_INSTRUCTIONS) {
        run_to_count(run, count)?;
        run.checkpoint()?;
    }
    run_to_count(run, goal.count)
}

/// Goes back to the last moment of the stretch that ends in the event at `index`: its thread is
/// at the instruction that makes the call or faults, or at the point.
pub fn go_to_end_of(run: &mut Run, index: u64) -> Result<()> {
    run.rewind(run.timeline().checkpoint_before(Moment::at(index + 1)))?;
    approach_event(run, index)?;
    loop {
        let counted = run.count(Traps::NONE, Leg::default())?;
        if counted.outcome.reason == Reason::Fault(Signal::SIGTRAP) {
            // Unlike a fault, a trap comes after its instruction.
            return go_to(run, run.now().with_count(run.now().count.saturating_sub(1)));
        } else if counted.has_arrived() {
            return Ok(());
        }
    }
}

/// Takes back a jump to `rrpage`, since that is no place for the user to find a thread.
pub fn leave_rrpage(run: &mut Run) -> Result<()> {
    if run.is_ours() && run.ip()? == ENTRY { go_back_one(run) } else { Ok(()) }
}

/// Undoes the last instruction of a stretch that is under way.
pub fn go_back_one(run: &mut Run) -> Result<()> {
    let now = measure(run)?;
    go_to(run, now.with_count(now.count.saturating_sub(1)))
}

/// Gives the present moment a count from the checkpoint before it. Where native running has lost
/// that, a re-run finds the moment by its state.
pub fn measure(run: &mut Run) -> Result<Moment> {
    measure_with(run, Traps::NONE, &mut approach_event)?;
    Ok(run.now())
}

/// Like [`measure`], and if that takes a re-run, it looks out for `traps` in the present stretch.
/// `approach` does as [`approach_event`] does.
pub fn measure_with(
    run: &mut Run,
    mut traps: &Traps,
    approach: &mut dyn FnMut(&mut Run, u64) -> Result<()>,
) -> Result<Seen> {
    let now = run.now();
    let earlier = run.timeline().checkpoint_before(now);
    if now.is_measured_from(earlier) {
        return Ok(Seen::Unknown);
    }
    let mut search = run.search_for_present()?;
    run.rewind(earlier)?;
    approach(run, now.index)?;
    let from = run.now();
    run.keep_checkpoint_for(from);
    let (mut seen, mut stops) = (Seen::NothingSince(from), 0);
    loop {
        let leg = Leg { goal: Some(&mut search), on_hit: OnHit::Note, ..Leg::default() };
        let counted = run.count(traps, leg)?;
        if let Some((moment, reason)) = counted.latest_hit() {
            run.keep_checkpoint_for(moment);
            seen = Seen::LastHit(moment, reason);
        }
        stops += u32::from(counted.hit.is_some());
        if stops >= PATIENCE {
            (traps, seen) = (Traps::NONE, Seen::Unknown);
        }
        if counted.has_arrived() {
            ensure!(counted.outcome.reason == Reason::Probe, UNREPEATABLE);
            break;
        }
    }
    if run.now() == from {
        // The present is that checkpoint's own moment, which may in turn lack a count.
        return measure_with(run, traps, approach);
    }
    Ok(seen)
}

/// Runs until the event at `index` is the next, and leaves a checkpoint there.
pub fn approach_event(run: &mut Run, index: u64) -> Result<()> {
    if run.now().index == index {
        return Ok(());
    }
    while let Some(nearer) = waypoint(run.now().index, index, FEW_EVENTS) {
        run_to_event(run, nearer)?;
        run.checkpoint()?;
    }
    run_to_event(run, index)?;
    run.checkpoint()
}

/// Runs until the event at `index` is the next.
pub fn run_to_event(run: &mut Run, index: u64) -> Result<()> {
    while run.now().index < index {
        run.advance(Traps::NONE, index)?;
    }
    Ok(())
}

pub fn run_to_count(run: &mut Run, count: u64) -> Result<()> {
    while run.now().count < count {
        let leg = Leg { budget: Some(count - run.now().count), ..Leg::default() };
        ensure!(!run.count(Traps::NONE, leg)?.has_arrived(), UNREPEATABLE);
    }
    Ok(())
}

pub const UNREPEATABLE: &str = "a re-run of the program did not pass through the same moments: it \
    may use an instruction that cannot be replayed, such as `rdrand`, or read its own breakpoints";
