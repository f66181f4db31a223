//! `backspin explain`: says why a recorded process failed.

use std::cell::RefCell;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::output::Output;
use super::{TraceArgument, text};
use crate::debugger::Interrupted;
use crate::explain::report::{Finding, Report, Site};
use crate::explain::text::{NO_FAILURE, Prose};
use crate::progress::Progress;
use crate::trace::Trace;
use crate::{explain, replay, units};

/// `record --explain` must not keep a CI job for ever.
const LONGEST_UNATTENDED: Duration = Duration::from_mins(5);

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("format").args(["json", "html"])))]
pub struct Arguments {
    #[command(flatten)]
    trace: TraceArgument,
    /// Explain this process, or one that runs this program
    #[arg(short = 'p', long, alias = "onprocess", value_name = "PID|NAME")]
    process: Option<String>,
    /// Give the report as JSON
    #[arg(long)]
    json: bool,
    /// Give the report as one self-contained web page
    #[arg(long)]
    html: bool,
    /// Write the JSON or the page to this file, and print the text
    #[arg(short, long, value_name = "FILE", requires = "format")]
    output: Option<PathBuf>,
    /// Stop after this long, such as 90 or 5m, with what has been found
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    max_time: Option<Duration>,
    /// Replay even if this CPU lacks a feature that the program was offered
    #[arg(long)]
    ignore_cpu: bool,
}

impl Arguments {
    /// After damage or a divergence it gives what it had found, and is then an error.
    pub fn run(self) -> Result<u8> {
        let trace = self.trace.open()?;
        replay::check_layout(&trace.header())?;
        if !self.ignore_cpu {
            replay::check_cpu(&trace.header())?;
        }
        let output = self.output.as_deref().map(Output::replacing).transpose()?;
        let has_text = output.as_ref().map_or(!self.json && !self.html, |it| !it.is_stream());
        let prose: &mut dyn Write = if has_text { &mut io::stdout() } else { &mut io::sink() };
        let (report, outcome) = investigate(&trace, self.process.as_deref(), self.max_time, prose);
        if (self.json || self.html) && (outcome.is_ok() || report.failure.is_some()) {
            let document = match self.json {
                true => serde_json::to_string_pretty(&report)? + "\n",
                false => {
                    explain::html::page(&trace, &report, &|site| replay_command(&trace, site))?
                }
            };
            match output {
                Some(output) => {
                    let written = (&output.file).write_all(document.as_bytes());
                    written.context("cannot write the report (choose another file with -o)")?;
                    output.publish()?;
                }
                None => io::stdout().write_all(document.as_bytes())?,
            }
        }
        outcome.map(|()| 0)
    }
}

/// For `record --explain`.
pub fn explain_on_stderr(trace: &Path) -> Result<()> {
    let trace = Trace::open(&std::path::absolute(trace)?)?;
    investigate(&trace, None, Some(LONGEST_UNATTENDED), &mut io::stderr()).1
}

fn replay_command(trace: &Trace, site: &Site) -> String {
    let path = text::shell_word(trace.path().as_os_str());
    // The event before a trace that starts in mid-run is not in it.
    let event = if site.event == trace.stops_before() { 0 } else { site.event };
    format!("backspin replay -f {} -g {event} {path}", site.pid)
}

/// Writes each finding to `out` as it is made. After an error, the report has what came before.
fn investigate(
    trace: &Trace,
    process: Option<&str>,
    limit: Option<Duration>,
    out: &mut dyn Write,
) -> (Report, Result<()>) {
    let (began, progress) = (Instant::now(), Progress::new("explaining"));
    let (command_for, written) = (|site: &Site| replay_command(trace, site), RefCell::new(Ok(())));
    let (mut prose, mut report) = (Prose::new(Some(&command_for)), Report::default());
    let mut say = |text: String| {
        progress.make_way_for(text.as_bytes());
        if let Err(error) = out.write_all(text.as_bytes()) {
            *written.borrow_mut() = Err(error.into());
        }
    };
    let mut interrupted = || {
        progress.count(began.elapsed().as_secs(), "s");
        written.borrow().is_err() || limit.is_some_and(|limit| began.elapsed() >= limit)
    };
    let mut outcome = explain::explain(trace, process, &mut interrupted, &mut |finding| {
        say(prose.word(&finding));
        report.add(finding);
    });
    let unfinished = match &outcome {
        Err(error) if error.is::<Interrupted>() => {
            outcome = Ok(());
            Some("the time allowed is up (`backspin explain --max-time` sets it)".into())
        }
        Err(error) => report.failure.is_some().then(|| format!("{error:#}")),
        Ok(()) => None,
    };
    if let Some(finding) = unfinished.map(Finding::Unfinished) {
        say(prose.word(&finding));
        report.add(finding);
    } else if outcome.is_ok() && report.failure.is_none() {
        say(format!("{NO_FAILURE}\n"));
    }
    (report, outcome.and(written.into_inner()))
}
