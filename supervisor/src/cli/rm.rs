//! `backspin rm`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::home;
use crate::trace::{self, NotATrace};
use crate::units;

#[derive(clap::Args)]
pub struct Arguments {
    /// Delete each trace in the trace home that ended longer ago than this, such as 12h or 7d
    #[arg(long, value_name = "TIME", value_parser = units::duration, conflicts_with = "traces")]
    older_than: Option<Duration>,
    /// A trace's directory or packed file, or its name in the trace home
    #[arg(required_unless_present = "older_than", value_name = "TRACE")]
    traces: Vec<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<u8> {
        let removals: Vec<_> = match self.older_than {
            Some(age) => home::entries()?.iter().map(|path| prune(path, age)).collect(),
            None => self.traces.iter().map(|name| remove(name)).collect(),
        };
        // A failure has kept no other trace from being removed.
        let status =
            |removal: Result<()>| super::conclude(removal.map(|()| 0), super::failure_status);
        Ok(removals.into_iter().map(status).max().unwrap_or(0))
    }
}

fn remove(name: &Path) -> Result<()> {
    let path = home::find_trace(Some(name))?;
    trace::remove(&path.canonicalize().unwrap_or(path))?;
    home::forget_lost_latest();
    Ok(())
}

/// Passes over what is no trace, and over a recording that is still going on.
fn prune(path: &Path, age: Duration) -> Result<()> {
    let is_old = trace::last_written(path).and_then(|it| it.elapsed().ok()) > Some(age);
    if !is_old || trace::is_being_recorded(path) {
        return Ok(());
    }
    remove(path).or_else(|error| if error.is::<NotATrace>() { Ok(()) } else { Err(error) })
}
