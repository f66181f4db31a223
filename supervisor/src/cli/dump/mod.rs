//! `backspin dump`: a line for each event, with the number of each stop, the tid and the time.

mod event;
mod filter;
mod syscall;
#[cfg(test)]
mod tests;

use std::io::{self, BufWriter, Write};

use anyhow::{Context as _, Result};
use trace_format::Event;

use self::filter::Filter;
use super::time::Zone;
use super::{TraceArgument, home, text};
use crate::trace::{Context, Trace};

/// How many effects may wait for the result of the call that comes before them.
const MAX_HELD: usize = 64;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    trace: TraceArgument,
    #[command(flatten)]
    filter: Filter,
}

impl Arguments {
    pub fn run(mut self) -> Result<u8> {
        // As for rr, a range may come without a trace before it.
        if let Some(name) = &self.trace.trace
            && let Some(range) = name.to_str().and_then(|name| filter::range(name).ok())
            && !home::find_trace(Some(name))?.exists()
        {
            self.filter.ranges.push(range);
            self.trace.trace = None;
        }
        let trace = self.trace.open()?;
        if !self.filter.ranges.is_empty() {
            trace.check_kept(self.filter.last())?;
        }
        // A range that begins later needs nothing from before the snapshot that precedes it.
        let first = self.filter.ranges.iter().map(|range| *range.start()).min().unwrap_or(0);
        match print(
            &trace.starting_at(|it| it.stops() < first),
            &self.filter,
            BufWriter::new(io::stdout().lock()),
        ) {
            Err(error) if error.is::<ReaderLeft>() => Ok(0),
            outcome => outcome.map(|()| 0),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
struct ReaderLeft;

fn print(trace: &Trace, filter: &Filter, out: impl Write) -> Result<()> {
    let checked = |written: io::Result<()>| match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => written.context("cannot write the events"),
    };
    let mut listing = Listing { out, zone: Zone::of(trace)?, held: Vec::new() };
    checked(listing.heading(trace))?;
    let (mut cursor, mut context, last) = (trace.cursor(), Context::new(trace), filter.last());
    let outcome = loop {
        let entry = match cursor.read() {
            Ok(Some(entry)) if context.stops <= last => entry,
            end => break end.map(drop),
        };
        let event = entry.event();
        context.pass(&event);
        if event.is_stop() || matches!(event, Event::Switch(_)) || listing.held.len() > MAX_HELD {
            checked(listing.release())?;
        }
        if filter.admits(&context)
            && !matches!(
                event,
                Event::Switch(_) | Event::Clock(_) | Event::Input { .. } | Event::Sample { .. }
            )
        {
            checked(listing.add(&event, &context))?;
        }
    };
    // All that came before any damage is still printed.
    checked(listing.release().and_then(|()| listing.out.flush())).and(outcome)
}

struct Listing<W> {
    out: W,
    zone: Zone,
    /// The line of a call whose result may yet join it, then those of its effects.
    held: Vec<String>,
}

impl<W: Write> Listing<W> {
    fn heading(&mut self, trace: &Trace) -> io::Result<()> {
        let header = trace.header();
        let (command, recorder) =
            (text::words(header.command.0), text::name(header.recorder.as_bytes()));
        let started = self.zone.in_full(header.started);
        writeln!(self.out, "# {command}, recorded by Backspin {recorder} at {started}")?;
        writeln!(self.out, "{:>8} {:>7} {:>12}", "event", "tid", "time")
    }

    fn add(&mut self, event: &Event, context: &Context) -> io::Result<()> {
        let mut description = event::describe(event);
        if let Event::Return(result) = event
            && let Some((call, entered)) = &context.thread.call
        {
            let row = syscall::row(call);
            let result = syscall::result(*result, row.returns_address());
            if let Some(call) = self.held.first_mut() {
                *call = format!("{call} = {result}");
                return self.release();
            }
            description = format!("{} of event {entered} = {result}", row.name());
        }

        let tid = context.thread.ids.map(|ids| ids.tid.to_string()).unwrap_or_default();
        let time = self.zone.time_of_day(context.thread.time);
        self.held.push(if event.is_stop() {
            format!("{:>8} {tid:>7} {time}  {description}", context.stops)
        } else {
            format!("{:>8} {tid:>7} {time}    {description}", "")
        });
        let awaits_result = matches!(event, Event::Enter(_)) || self.held.len() > 1;
        if awaits_result { Ok(()) } else { self.release() }
    }

    fn release(&mut self) -> io::Result<()> {
        self.held.drain(..).try_for_each(|line| writeln!(self.out, "{line}"))
    }
}
