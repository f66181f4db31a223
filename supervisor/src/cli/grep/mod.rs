//! `backspin grep`: finds the events at which the program wrote or read a line.
//!
//! The bytes come from a replay, through its tap. Meanwhile another thread reads the trace itself, to
//! learn which process, descriptor and time each piece belongs to, and searches.

mod descriptors;
mod lines;
mod report;
mod searcher;

use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use regex::bytes::{Regex, RegexBuilder};
use rrpage::replay::tap::Direction;

use self::report::Report;
use self::searcher::Searcher;
use super::TraceArgument;
use crate::replay;
use crate::trace::Trace;

const NO_MATCH: u8 = 1;
/// As for grep, whatever went wrong.
const TROUBLE: u8 = 2;
/// How many blocks of tapped bytes may wait for the searcher.
const QUEUE: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// Search what the processes read, instead of what they wrote
    #[arg(long)]
    input: bool,
    /// Match upper and lower case alike
    #[arg(short, long)]
    ignore_case: bool,
    /// Take PATTERN as plain text
    #[arg(short = 'F', long)]
    fixed_strings: bool,
    /// Take PATTERN as an extended regular expression, which is the default
    #[arg(short = 'E', long, conflicts_with = "fixed_strings")]
    extended_regexp: bool,
    /// Print a JSON object for each match
    #[arg(long)]
    json: bool,
    /// Replay even if this CPU lacks a feature that the program was offered
    #[arg(long)]
    ignore_cpu: bool,
    /// A regular expression
    pattern: String,
    #[command(flatten)]
    trace: TraceArgument,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let (pattern, trace) = (self.pattern()?, self.trace.open()?);
        replay::check_layout(&trace.header())?;
        if !self.ignore_cpu {
            replay::check_cpu(&trace.header())?;
        }
        let direction = if self.input { Direction::Read } else { Direction::Written };
        let (path, (sender, blocks)) = (trace.path(), mpsc::sync_channel(QUEUE));
        let search = move || {
            let trace = Trace::open(path)?;
            Searcher::new(&trace, direction, Report::new(&trace, pattern, self.json)?)
                .run(trace.cursor(), blocks)
        };
        thread::scope(|scope| {
            let searcher = thread::Builder::new()
                .spawn_scoped(scope, search)
                .context("cannot start a thread")?;
            let replayed = replay::tap(&trace, direction, sender);
            let has_matched = searcher.join().map_err(|_| anyhow!("the search panicked"))??;
            replayed.map(|()| if has_matched { 0 } else { NO_MATCH })
        })
    }

    /// As for grep, each line of the argument is a pattern of its own.
    fn pattern(&self) -> Result<Regex> {
        let source =
            |line: &str| if self.fixed_strings { regex::escape(line) } else { line.into() };
        let alternatives: Vec<_> = self.pattern.split('\n').map(source).collect();
        let mut builder = RegexBuilder::new(&alternatives.join("|"));
        let pattern = builder.case_insensitive(self.ignore_case).multi_line(true).build();
        pattern.context("cannot use the pattern (-F takes it as plain text)")
    }
}

pub fn failure_status(_: &anyhow::Error) -> u8 {
    TROUBLE
}
