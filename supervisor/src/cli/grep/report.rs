//! Prints the matches.

use std::io::{self, BufWriter, Stdout, Write};

use anyhow::{Context, Result};
use regex::bytes::Regex;
use serde::Serialize;
use serde_json_fmt::JsonFormat;

use super::lines::{Lines, Origin};
use crate::cli::text;
use crate::cli::time::Zone;
use crate::trace::Trace;

#[derive(Serialize)]
struct Match<'a> {
    event: u64,
    time: &'a str,
    pid: i32,
    tid: i32,
    destination: &'a str,
    line: &'a str,
}

/// Searches the lines that it is given. A failure to print shows at the next [`Self::flush`].
pub struct Report {
    pattern: Regex,
    printer: Printer,
}

struct Printer {
    out: BufWriter<Stdout>,
    zone: Zone,
    json: Option<JsonFormat>,
    has_matched: bool,
    failure: Option<io::Error>,
}

impl Report {
    pub fn new(trace: &Trace, pattern: Regex, as_json: bool) -> Result<Self> {
        let (out, json) =
            (BufWriter::new(io::stdout()), as_json.then(|| JsonFormat::new().ascii(true)));
        let printer =
            Printer { out, zone: Zone::of(trace)?, json, has_matched: false, failure: None };
        Ok(Self { pattern, printer })
    }

    pub fn add(&mut self, lines: &mut Lines, destination: &[u8], piece: &[u8], origin: Origin) {
        lines.add(piece, origin, &self.pattern, &mut |at, line| {
            self.printer.note(at, destination, line)
        });
    }

    pub fn end_line(&mut self, lines: &mut Lines, destination: &[u8]) {
        lines.end(&self.pattern, &mut |at, line| self.printer.note(at, destination, line));
    }

    pub fn flush(&mut self) -> Result<()> {
        let printer = &mut self.printer;
        printer
            .failure
            .take()
            .map_or_else(|| printer.out.flush(), Err)
            .context("cannot print the matches")
    }

    pub fn has_matched(&self) -> bool {
        self.printer.has_matched
    }
}

impl Printer {
    fn note(&mut self, origin: Origin, destination: &[u8], line: &[u8]) {
        self.has_matched = true;
        if self.failure.is_none() {
            self.failure = self.print(origin, destination, line).err();
        }
    }

    fn print(&mut self, origin: Origin, destination: &[u8], line: &[u8]) -> io::Result<()> {
        let Origin { event, time, pid, tid } = origin;
        let time = &self.zone.in_full(time);
        let Some(json) = &self.json else {
            let [destination, line] = [destination, line].map(text::escaped);
            return writeln!(self.out, "{event}\t{time}\t{pid}\t{destination}\t{line}");
        };
        let [destination, line] = &[destination, line].map(String::from_utf8_lossy);
        json.format_to_writer(&mut self.out, &Match { event, time, pid, tid, destination, line })?;
        writeln!(self.out)
    }
}
