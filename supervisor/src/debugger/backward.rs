//! Going backward: re-runs what lies between checkpoints, the latest part first, to find the last hit.
//!
//! After [`PATIENCE`] hits, a scan skips half of what remains. It comes back to that half only if the
//! rest has no hit.

use anyhow::{Result, ensure};
use rrpage::layout::ENTRY;
use trace_format::{Event, ThreadId};

use super::catches::Catches;
use super::run::{Leg, Run};
use super::scouts::Scouts;
use super::stop::{Motion, Stop, StopReason};
use super::timeline::Moment;
use super::traps::Traps;
use super::travel::{self, PATIENCE, Seen, UNREPEATABLE};
use crate::executor::OnHit;

/// The last hit that a scan saw.
#[derive(Clone, Copy)]
enum Found {
    At(Moment, StopReason),
    /// The hit is somewhere in the stretch that ends in this event.
    InStretch(u64),
    /// The hit was made by the event with this index, or by another process from that event on.
    Effect(u64, StopReason),
}

/// What a scan has shown of the run from the checkpoint at `start` on.
struct Scanned {
    start: Moment,
    found: Option<Found>,
}

pub fn backward(run: &mut Run, traps: &Traps, motion: Motion) -> Result<Stop> {
    let reason = match motion {
        Motion::Step(thread) | Motion::FinishStep(thread) => {
            if traps.catches == Catches::NONE {
                return step_back(run, traps, thread);
            }
            let mut traps = traps.clone();
            traps.catches = Catches::NONE;
            return step_back(run, &traps, thread);
        }
        Motion::Continue if traps.is_empty() && traps.catches == Catches::NONE => None,
        Motion::Continue => search(run, traps, run.timeline().start())?,
    };
    if reason.is_none() {
        run.rewind(run.timeline().start())?;
    }
    Ok(run.stop(reason.unwrap_or(StopReason::Start)))
}

fn step_back(run: &mut Run, traps: &Traps, thread: ThreadId) -> Result<Stop> {
    let from = run.replayer().processes().registers(thread).map(|registers| registers.ip());
    loop {
        let is_running = run.replayer().processes().current_id() == thread;
        if is_running && !travel::measure(run)?.is_between_events() {
            let hit = undo_instruction(run, traps)?;
            return Ok(run.stop(hit.unwrap_or(StopReason::Step)));
        }
        let last_stop = run.replayer().processes().thread(thread).and_then(|it| it.last_stop);
        let Some(index) = last_stop else {
            return Ok(Stop { thread, reason: StopReason::Start });
        };
        if !traps.is_empty()
            && let Some(reason) = search(run, traps, Moment::at(index + 1))?
        {
            return Ok(run.stop(reason));
        }
        travel::go_to_end_of(run, index)?;
        let has_moved = match run.next_event()?.event() {
            Event::Point(_) => false,
            Event::Fault { .. } => Some(run.ip()?) != from,
            _ => run.ip()? != ENTRY,
        };
        if has_moved {
            return Ok(run.stop(StopReason::Step));
        }
    }
}

/// Goes back one instruction, and tells of a watchpoint that it sets off.
fn undo_instruction(run: &mut Run, traps: &Traps) -> Result<Option<StopReason>> {
    travel::go_back_one(run)?;
    if !traps.has_watchpoints() {
        return Ok(None);
    }
    let before = run.now();
    let hit = run.count(traps, Leg { budget: Some(1), skip_start: true, ..Leg::default() })?.hit;
    travel::go_to(run, before)?;
    Ok(hit)
}

/// Goes back to the last hit from `floor` on, which is between events. If there is none, it ends
/// up no earlier than `floor`.
fn search(run: &mut Run, traps: &Traps, floor: Moment) -> Result<Option<StopReason>> {
    let (from, mut scouts) = (run.now(), Scouts::new(run, traps, floor));
    loop {
        let Scanned { start, found } = match measure_and_scan(run, traps, floor, from)? {
            Some(scanned) => scanned,
            None => {
                let end = scouts.skip_clear(run)?;
                if end <= floor {
                    return Ok(None);
                }
                run.rewind(run.timeline().checkpoint_before(end))?;
                if run.now() < floor {
                    travel::go_to(run, floor)?;
                }
                scan(run, traps, end, from)?
            }
        };
        match found {
            None => run.rewind(start)?,
            Some(Found::At(moment, reason)) => {
                return travel::go_to(run, moment).map(|()| Some(reason));
            }
            Some(Found::Effect(index, reason)) => {
                return go_before_effect(run, index).map(|()| Some(reason));
            }
            Some(Found::InStretch(index)) => {
                travel::go_to_end_of(run, index)?;
                if !run.ends_at_point()? && is_at_breakpoint(run, traps)? {
                    return Ok(Some(StopReason::Breakpoint));
                }
            }
        }
    }
}

/// Gives the present a count. If that takes a re-run, that is a scan too.
fn measure_and_scan(
    run: &mut Run,
    traps: &Traps,
    floor: Moment,
    from: Moment,
) -> Result<Option<Scanned>> {
    let mut earlier = None;
    let seen = travel::measure_with(run, traps, &mut |run, index| {
        if run.now() < floor || run.now().index == index {
            return travel::approach_event(run, index);
        }
        earlier = Some(scan_events(run, traps, (run.now(), index), from)?);
        run.checkpoint()
    })?;
    Ok(match seen {
        Seen::Unknown => None,
        Seen::LastHit(start, reason) => {
            Some(Scanned { start, found: Some(Found::At(start, reason)) })
        }
        // The last stretch may have been long enough to cost the scan its checkpoint.
        Seen::NothingSince(start) => earlier
            .filter(|it| it.found.is_some() || run.timeline().has_checkpoint_at(it.start))
            .or(Some(Scanned { start, found: None })),
    })
}

fn is_at_breakpoint(run: &mut Run, traps: &Traps) -> Result<bool> {
    let (ip, before) = (run.ip()?, run.now());
    if !traps.is_conditional(ip) {
        return Ok(traps.breakpoints().contains(&ip));
    }
    let hit = run.count(traps, Leg { budget: Some(1), ..Leg::default() })?.hit;
    if run.now() != before {
        travel::go_to(run, before)?;
    }
    Ok(hit == Some(StopReason::Breakpoint))
}

/// Goes to the syscall that had an effect, unless other threads have run since that.
fn go_before_effect(run: &mut Run, index: u64) -> Result<()> {
    travel::go_to(run, Moment::at(index))?;
    let threads = run.replayer().processes().threads_of(run.process());
    let latest = threads.filter_map(|(_, thread)| thread.last_stop).max();
    match run.replayer().processes().current()?.0.last_stop {
        Some(own) if Some(own) == latest => travel::go_to_end_of(run, own),
        _ => Ok(()),
    }
}

/// Runs from the checkpoint before `end` to there. The result may start at a later checkpoint. A catch at
/// `from`, where the search began, is no hit.
fn scan(run: &mut Run, traps: &Traps, end: Moment, from: Moment) -> Result<Scanned> {
    let start = run.timeline().checkpoint_before(end);
    let scanned = scan_events(run, traps, (start, end.index), from)?;
    run.without_timed_checkpoints(|run| scan_instructions(run, traps, end.count, scanned))
}

/// Takes a checkpoint at which a scan starts afresh, and returns its moment.
fn start_afresh(run: &mut Run) -> Result<Moment> {
    run.checkpoint()?;
    run.keep_checkpoint_for(run.now());
    Ok(run.now())
}

/// The checkpoints that it leaves shorten the way back to a hit, and any search that goes on from there.
fn scan_events(run: &mut Run, traps: &Traps, way: (Moment, u64), from: Moment) -> Result<Scanned> {
    run.keep_checkpoint_for(way.0);
    match run.timeline().has_snapshots() {
        true => run.with_sparse_checkpoints(|run| note_hits(run, traps, way, from)),
        false => note_hits(run, traps, way, from),
    }
}

fn note_hits(
    run: &mut Run,
    traps: &Traps,
    (mut start, end): (Moment, u64),
    from: Moment,
) -> Result<Scanned> {
    let (mut found, mut hits) = (None, 0);
    while run.now().index < end {
        let (before, entry, is_ours) = (run.now().index, run.next_event()?, run.is_ours());
        let signal = traps.catches.before(&entry.event()).filter(|_| is_ours);
        let caught = |run: &Run, reason| (run.now() != from).then(|| Found::At(run.now(), reason));
        let hit = match (run.advance(traps, end)?, signal) {
            (_, Some(signal)) => Some(Found::At(Moment::at(before), signal)),
            (None, _) => continue,
            (Some(reason), _) if reason.is_catch() => caught(run, reason),
            (Some(_), _) if entry.event().is_stop() && is_ours => {
                let (index, stop) = (run.now().index, run.next_event()?);
                let reason = run.catch_after(traps, &stop.event());
                travel::run_to_event(run, index + 1)?;
                reason.and_then(|reason| caught(run, reason)).or(Some(Found::InStretch(index)))
            }
            (Some(reason), _) => Some(Found::Effect(before, reason)),
        };
        if hit.is_some() {
            found = hit;
            // The scan's start is no longer needed.
            run.keep_checkpoint_for(Moment::at(before).max(start));
        }
        hits += 1;
        let middle = run.now().index.midpoint(end);
        if hits >= PATIENCE && middle > run.now().index {
            travel::run_to_event(run, middle)?;
            (start, found, hits) = (start_afresh(run)?, None, 0);
        }
    }
    Ok(Scanned { start, found })
}

fn scan_instructions(
    run: &mut Run,
    traps: &Traps,
    end: u64,
    Scanned { mut start, mut found }: Scanned,
) -> Result<Scanned> {
    let mut hits = 0;
    while run.now().count < end && run.is_ours() {
        let budget = Some(end - run.now().count);
        let leg = Leg { budget, on_hit: OnHit::Note, ..Leg::default() };
        let counted = run.count(traps, leg)?;
        ensure!(!counted.has_arrived(), UNREPEATABLE);
        found = counted.latest_hit().map(|(moment, reason)| Found::At(moment, reason)).or(found);
        hits += u32::from(counted.hit.is_some());
        let middle = run.now().count.midpoint(end);
        if hits >= PATIENCE && middle > run.now().count {
            travel::run_to_count(run, middle)?;
            (start, found, hits) = (start_afresh(run)?, None, 0);
        }
    }
    Ok(Scanned { start, found })
}
