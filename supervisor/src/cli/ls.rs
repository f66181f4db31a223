//! `backspin ls`.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;

use super::{home, rr, text};
use crate::trace::{self, Damaged, Summary, Trace};
use crate::tracee::Signal;

#[derive(clap::Args)]
pub struct Arguments {
    /// List the newest first
    #[arg(short = 't', long)]
    sort_by_age: bool,
    /// Reverse the order
    #[arg(short, long)]
    reverse: bool,
    /// Start with a heading, and read each trace to say how its run ended
    #[arg(short, long)]
    long_listing: bool,
}

struct Row {
    started: u64,
    name: String,
    details: String,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let (mut rows, as_rr) = (rows(self.long_listing)?, rr::is_linked());
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        if self.sort_by_age || !as_rr {
            rows.sort_by_key(|row| row.started);
        }
        // rr's `-t` puts the oldest first, whatever its help says, and tools count on that.
        if self.reverse != (self.sort_by_age && !as_rr) {
            rows.reverse();
        }
        if self.long_listing {
            let details = format!("{:>14} {:>12}  {:11}  CMD", "WHEN", "SIZE", "ENDED");
            rows.insert(0, Row { started: 0, name: "NAME".into(), details });
        }
        let width = rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0);
        let mut listing = String::new();
        for Row { name, details, .. } in rows {
            match as_rr && !self.long_listing {
                true => writeln!(listing, "{name}")?,
                false => writeln!(listing, "{name:width$}  {details}")?,
            }
        }
        super::print(&listing)
    }
}

fn rows(with_endings: bool) -> Result<Vec<Row>> {
    let latest = home::find_trace(None).ok().and_then(|link| link.canonicalize().ok());
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut rows = Vec::new();
    for path in home::entries()? {
        let name = text::plain(path.file_name().unwrap_or_default().as_bytes());
        rows.push(match Trace::open(&path) {
            Ok(trace) => {
                let (header, megabytes) = (trace.header(), trace.size()? as f64 / 1e6);
                let age = age(now.saturating_sub(Duration::from_nanos(header.started)));
                let mark = if latest.as_deref() == Some(trace.path()) { "  (latest)" } else { "" };
                let command = text::words(header.command.0);
                let ending =
                    if with_endings { format!("{:11}  ", ending(&trace)) } else { String::new() };
                let details = format!("{age:>10} ago {megabytes:>9.1} MB  {ending}{command}{mark}");
                Row { started: header.started, name, details }
            }
            Err(error) if error.is::<Damaged>() => {
                Row { started: 0, name, details: "damaged".into() }
            }
            Err(_) => continue,
        });
    }
    Ok(rows)
}

/// How the first process ended, or why the trace does not say.
fn ending(trace: &Trace) -> String {
    if trace::is_being_recorded(trace.path()) {
        return "recording".into();
    }
    let Summary { status, damage, .. } = Summary::of(trace);
    match (status, damage.map(|error| error.downcast())) {
        (Some(status), _) => match status.signal() {
            Some(signal) => Signal(signal as u8).to_string(),
            None => format!("exit {}", status.code().unwrap_or_default()),
        },
        (None, None) => "ended early".into(),
        (None, Some(Ok(Damaged::CutShort { .. }))) => "cut short".into(),
        (None, Some(_)) => "damaged".into(),
    }
}

fn age(age: Duration) -> String {
    let units = [(86_400, "days"), (3600, "hours"), (60, "min")];
    let fitting = units.into_iter().find(|(seconds, _)| age.as_secs() >= 2 * seconds);
    let (seconds, unit) = fitting.unwrap_or((1, "s"));
    format!("{} {unit}", age.as_secs() / seconds)
}
