//! `replay --at`: finds the event at a wall-clock time.

use std::ops::RangeInclusive;

use anyhow::{Context as _, Result, anyhow, bail};
use trace_format::ProcessId;

use super::Zone;
use super::spelling::{self, Spelling};
use crate::cli::complain;
use crate::debugger;
use crate::progress::Progress;
use crate::trace::{Context, Trace};

const SECOND: u64 = 1_000_000_000;
/// A log cuts its times down to this, so the line was made up to this long after the time that it bears.
const LOG_RESOLUTION: u64 = 1_000_000;
/// How far the trace's clock may lag behind the wall clock.
const CLOCK_LAG: u64 = 4_000_000;

#[derive(clap::Args)]
pub struct At {
    /// Start at this time, such as 14:03:07.250, RFC 3339, seconds since 1970, +90s or -2s
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = spelling::parse)]
    #[arg(conflicts_with_all = ["autopilot", "goto", "end"])]
    at: Option<Spelling>,
}

#[derive(Clone, Copy)]
struct Stop {
    event: u64,
    time: u64,
    pid: i32,
    has_read_time: bool,
}

impl At {
    /// If a time was given, makes `options` start at its event, and says which that is.
    pub fn apply_to(&self, options: &mut debugger::Options, trace: &Trace) -> Result<()> {
        let Some(spelling) = &self.at else { return Ok(()) };
        let zone = Zone::of(trace)?;
        let (end, damage) = visit_stops(&trace.starting_at(|_| true), None, |_| {});
        let time = resolve(spelling, Context::new(trace).latest..=end, &zone);
        let time = time.map_err(|error| match damage {
            Some(damage) => damage.context(error),
            None => error,
        })?;

        // The first event of that millisecond, or else the last before it, or else the first of all.
        // A thread that has just read that time is the likeliest to have logged it.
        let rank = |stop: &Stop| match stop.time.checked_sub(time) {
            Some(after @ ..LOG_RESOLUTION) => (u8::from(!stop.has_read_time), after, stop.event),
            None => (2, time - stop.time, u64::MAX - stop.event),
            Some(after) => (3, after, stop.event),
        };
        let mut best = None;
        visit_stops(trace, options.named_process(trace)?, |stop| {
            best = best.into_iter().chain([stop]).min_by_key(rank)
        });
        let Stop { event, time, pid, .. } =
            best.context("that process has no event to start at")?;
        let remark = match spelling.is_local() && !zone.is_recorded {
            true => "; the trace does not give its host's time zone, so this machine's was used",
            false => "",
        };
        complain(format_args!(
            "starting after event {event} of process {pid}, at {}{remark}",
            zone.in_full(time)
        ));
        options.goto = Some(event);
        Ok(())
    }
}

/// The one time within `span` that `spelling` means.
fn resolve(spelling: &Spelling, span: RangeInclusive<u64>, zone: &Zone) -> Result<u64> {
    let mut meanings = spelling.meanings(&span, &zone.rules).map_err(|error| anyhow!(error))?;
    meanings.retain(|time| {
        // A time in whole seconds stands for all of that second.
        let precision = if time % SECOND == 0 { SECOND } else { CLOCK_LAG };
        time.saturating_add(precision) > *span.start()
            && time.saturating_sub(CLOCK_LAG) <= *span.end()
    });
    match meanings[..] {
        [time] => Ok(time),
        [] => bail!(
            "that time is outside the trace, which runs from {} to {} (+0s to +{:.3}s)",
            zone.in_full(*span.start()),
            zone.in_full(*span.end()),
            (span.end() - span.start()) as f64 / SECOND as f64
        ),
        [first, second, ..] => bail!(
            "that time comes more than once in the trace; give it in full, as {} or {}",
            zone.in_full(first),
            zone.in_full(second)
        ),
    }
}

/// Returns the time at which the trace ends, and any damage that ends it.
fn visit_stops(
    trace: &Trace,
    process: Option<ProcessId>,
    mut visit: impl FnMut(Stop),
) -> (u64, Option<anyhow::Error>) {
    let (progress, mut cursor, mut context) =
        (Progress::new("reading"), trace.cursor(), Context::new(trace));
    loop {
        let entry = match cursor.read() {
            Ok(Some(entry)) => entry,
            last => return (context.latest, last.err()),
        };
        let event = entry.event();
        context.pass(&event);
        if event.is_stop()
            && let Some(ids) =
                context.thread.ids.filter(|ids| process.is_none_or(|it| it == ids.process))
        {
            visit(Stop {
                event: context.stops,
                time: context.thread.time,
                pid: ids.pid,
                has_read_time: context.thread.has_read_time,
            });
            cursor.report_to(&progress);
        }
    }
}
