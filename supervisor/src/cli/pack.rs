//! `backspin pack`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use trace_format::Event;

use super::examining::{self, Additions};
use super::output::Output;
use super::{TraceArgument, complain};
use crate::trace::{Packer, Summary, Trace, is_being_recorded};
use crate::units;

/// By then, a recorder has written all that happened before the command.
const RECORDERS_LAG: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write, which must be new
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Pack only the last TIME of the trace, and the little before it that replay needs
    #[arg(long, value_name = "TIME", value_parser = units::duration, conflicts_with = "from")]
    last: Option<Duration>,
    /// Pack only from this event on, and the little before it that replay needs
    #[arg(long, value_name = "EVENT")]
    from: Option<u64>,
    #[command(flatten)]
    additions: Additions,
    #[command(flatten)]
    trace: TraceArgument,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let (mut trace, path) = (self.trace.open()?, &self.output);
        let output = Output::new(path)?;
        if is_being_recorded(trace.path()) {
            std::thread::sleep(RECORDERS_LAG);
            trace = Trace::open(trace.path())?;
        }
        let cannot = || format!("cannot pack into {path:?}");
        let first = self.first_event(&trace).with_context(cannot)?;
        let trace = trace.starting_at(|snapshot| snapshot.stops() < first);
        let packer = match first > 1 && trace.snapshots().is_empty() {
            true => examining::pack_by_replay(&trace, first, path),
            false => Packer::new(&trace),
        };
        let mut packer = packer.with_context(cannot)?;
        self.additions.attach_to(&mut packer, &trace)?;
        packer.write(&output.file).with_context(cannot)?;
        output.publish()?;
        if !packer.is_whole() {
            complain("warning: the trace is cut short; all that can be replayed has been packed");
        }
        Ok(0)
    }

    /// The number of the first stop that the pack must have.
    fn first_event(&self, trace: &Trace) -> Result<u64> {
        if self.from.is_none() && self.last.is_none() {
            return Ok(0);
        }
        let end = Summary::of(&trace.starting_at(|_| true));
        if let Some(event) = self.from {
            ensure!(event <= end.events, "there is no event {event}: the last is {}", end.events);
            return if event == 0 { Ok(0) } else { trace.check_kept(event).map(|()| event) };
        }
        let time =
            Duration::from_nanos(end.nanoseconds).saturating_sub(self.last.unwrap_or_default());
        let time = time.as_nanos() as u64;
        if !trace.snapshots().is_empty() {
            return Ok(trace.starting_at(|it| it.landmark.nanoseconds <= time).stops_before() + 1);
        }
        // The clock is logged just before a stop or a result, so the stop before that is early enough.
        let (mut cursor, mut stops) = (trace.cursor(), 0);
        while let Ok(Some(entry)) = cursor.read() {
            match entry.event() {
                Event::Clock(now) if now >= time => break,
                event => stops += u64::from(event.is_stop()),
            }
        }
        Ok(stops)
    }
}
