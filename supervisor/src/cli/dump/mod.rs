//! `backspin dump`: a line for each event, with the number of each stop and the thread's tid.

mod event;
mod syscall;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use trace_format::syscalls::Syscall;
use trace_format::{Event, ThreadId};

use super::text;
use crate::trace::Trace;

/// How many effects may wait for the result of the call that comes before them.
const MAX_HELD: usize = 64;

pub fn run(trace: &Trace) -> Result<()> {
    match print(trace, BufWriter::new(io::stdout().lock())) {
        Err(error) if error.is::<ReaderLeft>() => Ok(()),
        outcome => outcome,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
struct ReaderLeft;

fn print(trace: &Trace, out: impl Write) -> Result<()> {
    let checked = |written: io::Result<()>| match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => written.context("cannot write the events"),
    };
    let mut listing = Listing::new(out);
    checked(listing.heading(trace))?;
    let mut cursor = trace.cursor();
    loop {
        match cursor.read() {
            Ok(Some(entry)) => checked(listing.add(&entry.event()))?,
            // All that came before any damage is still printed.
            last => return checked(listing.close()).and(last.map(drop)),
        }
    }
}

#[derive(Default)]
struct ThreadColumn {
    tid: Option<i32>,
    /// The call that it is in, and that call's event number.
    call: Option<(&'static Syscall, u64)>,
}

struct Listing<W> {
    out: W,
    stops: u64,
    current: ThreadId,
    threads: HashMap<ThreadId, ThreadColumn>,
    /// The line of a call whose result may yet join it, then those of its effects.
    held: Vec<String>,
}

impl<W: Write> Listing<W> {
    fn new(out: W) -> Self {
        Self { out, stops: 0, current: ThreadId(1), threads: HashMap::new(), held: Vec::new() }
    }

    fn heading(&mut self, trace: &Trace) -> io::Result<()> {
        let header = trace.header();
        let (command, recorder) = (text::words(header.command.0), header.recorder.as_bytes());
        writeln!(self.out, "# {command}, recorded by Backspin {}", text::name(recorder))?;
        writeln!(self.out, "{:>8} {:>7}", "event", "tid")
    }

    fn add(&mut self, event: &Event) -> io::Result<()> {
        if event.is_stop() || matches!(event, Event::Switch(_)) || self.held.len() > MAX_HELD {
            self.release()?;
        }
        self.stops += u64::from(event.is_stop());
        match event {
            Event::Switch(thread) => {
                self.current = *thread;
                return Ok(());
            }
            Event::Spawn(spawn) => {
                self.threads.entry(spawn.thread).or_default().tid = Some(spawn.tid)
            }
            Event::Exec(exec) => self.thread().tid = Some(exec.pid),
            Event::Enter(call) => self.thread().call = Some((syscall::row(call), self.stops)),
            _ => {}
        }

        let mut description = event::describe(event);
        if let Event::Return(result) = event
            && let Some((row, entered)) = self.thread().call.take()
        {
            let result = syscall::result(*result, row.returns_address());
            if let Some(call) = self.held.first_mut() {
                *call = format!("{call} = {result}");
                return self.release();
            }
            description = format!("{} of event {entered} = {result}", row.name());
        }

        let tid = self.thread().tid.map(|tid| tid.to_string()).unwrap_or_default();
        self.held.push(if event.is_stop() {
            format!("{:>8} {tid:>7}  {description}", self.stops)
        } else {
            format!("{:>8} {tid:>7}    {description}", "")
        });
        if let Event::Exit { .. } = event {
            self.threads.remove(&self.current);
        }
        let awaits_result = matches!(event, Event::Enter(_)) || self.held.len() > 1;
        if awaits_result { Ok(()) } else { self.release() }
    }

    fn thread(&mut self) -> &mut ThreadColumn {
        self.threads.entry(self.current).or_default()
    }

    fn release(&mut self) -> io::Result<()> {
        self.held.drain(..).try_for_each(|line| writeln!(self.out, "{line}"))
    }

    fn close(&mut self) -> io::Result<()> {
        self.release()?;
        self.out.flush()
    }
}
