//! `backspin rm`.

use std::path::PathBuf;

use super::home;
use crate::trace;

#[derive(clap::Args)]
pub struct Arguments {
    /// A trace's directory or packed file, or its name in the trace home
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
}

impl Arguments {
    /// A failure keeps no other trace from being removed.
    pub fn run(self) -> u8 {
        let remove = |name: &PathBuf| {
            let path = home::find_trace(Some(name))?;
            trace::remove(&path.canonicalize().unwrap_or(path))?;
            home::forget_lost_latest();
            Ok(0)
        };
        let statuses =
            self.traces.iter().map(|it| super::conclude(remove(it), super::failure_status));
        statuses.max().unwrap_or(0)
    }
}
