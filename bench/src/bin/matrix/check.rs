//! What it takes for a row to pass.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use backspin_bench::process::Run;

use crate::site::Site;

/// How many differing lines a failure shows from each side.
const LINES_SHOWN: usize = 20;

pub struct Sample {
    pub native_seconds: f64,
    pub record_seconds: f64,
    pub replay_seconds: f64,
    pub trace_bytes: u64,
}

/// The recording must print the native stdout, and its replay all that the recording printed.
pub fn record_and_replay(site: &Site, native: &Run, options: &[String]) -> Result<Sample> {
    let text = |run: &Run| String::from_utf8_lossy(&run.stdout).into_owned();
    let recorded = site.record(options)?;
    if let Some(line) = recorded.stderr.lines().find(|line| line.contains("recording has stopped"))
    {
        bail!("{line}");
    }
    compare(&text(native), &text(&recorded))
        .context("the recording's result is not the native one")?;
    compare(&site.client_output("native")?, &site.client_output("record")?)
        .context("the recording's client did not see the native result")?;

    let replayed = site.replay()?;
    compare(&text(&recorded), &text(&replayed)).context("the replay's stdout differs")?;
    compare(&without_warnings(&recorded.stderr), &replayed.stderr)
        .context("the replay's stderr differs")?;
    Ok(Sample {
        native_seconds: native.seconds,
        record_seconds: recorded.seconds,
        replay_seconds: replayed.seconds,
        trace_bytes: site.trace_bytes()?,
    })
}

/// The recorder's warnings may fall in the middle of the program's lines.
fn without_warnings(stderr: &str) -> String {
    let mut pieces = stderr.split("backspin: warning: ");
    let first = pieces.next();
    first.into_iter().chain(pieces.filter_map(|piece| Some(piece.split_once('\n')?.1))).collect()
}

fn compare(expected: &str, found: &str) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    let only_in = |one: &str, other: &str, mark: char| -> String {
        let others: HashSet<_> = other.lines().collect();
        let lines = one.lines().filter(|line| !others.contains(line));
        lines.take(LINES_SHOWN).map(|line| format!("\n{mark} {line}")).collect()
    };
    match only_in(expected, found, '-') + &only_in(found, expected, '+') {
        difference if difference.is_empty() => bail!("the lines differ in order or number"),
        difference => bail!("- expected, + found{difference}"),
    }
}
