//! Runs a row in each way in turn, so that a change in the machine's load hits all ways alike.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use backspin_bench::process::{Run, command_in, run, run_on_one_core};
use backspin_bench::{REPOSITORY, median};
use serde::Serialize;

use crate::rows::Row;

pub struct Plan {
    pub backspin: PathBuf,
    pub runs: usize,
    pub slow_path: bool,
}

/// Every figure is a median.
#[derive(Serialize)]
pub struct Figures {
    pub row: &'static str,
    pub native: Cost,
    /// For a pinned row, this is the baseline of the ratios.
    pub native_on_one_core: Option<Cost>,
    pub record: Recording,
    pub record_slow_path: Option<Recording>,
    pub replay: Cost,
}

#[derive(Serialize)]
pub struct Cost {
    pub seconds: f64,
    pub ratio: f64,
    pub peak_bytes: u64,
}

#[derive(Serialize)]
pub struct Recording {
    #[serde(flatten)]
    pub cost: Cost,
    pub fast_syscalls: u64,
    pub stops: u64,
    pub trace_bytes: u64,
}

#[derive(Default)]
struct Samples {
    native: Vec<Run>,
    native_on_one_core: Vec<Run>,
    record: Vec<Run>,
    record_slow_path: Vec<Run>,
    replay: Vec<Run>,
}

impl Plan {
    pub fn measure(&self, row: &Row) -> Result<Figures> {
        let directory = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
        let site = Site { directory: directory.path(), row, backspin: &self.backspin };
        site.shell(row.setup)?;
        // Warms the caches.
        run(&mut site.native()?)?;

        let mut samples = Samples::default();
        for _ in 0..self.runs {
            samples.native.push(run(&mut site.native()?)?);
            if row.pinned {
                samples.native_on_one_core.push(run_on_one_core(&mut site.native()?)?);
            }
            let (recorded, replayed) = (site.record(&[])?, site.replay()?);
            ensure!(replayed.stdout == recorded.stdout, "the replay printed something else");
            samples.record.push(recorded);
            samples.replay.push(replayed);
            if self.slow_path {
                samples.record_slow_path.push(site.record(&["-n"])?);
            }
        }
        samples.summarize(row)
    }
}

/// A row in its directory.
struct Site<'a> {
    directory: &'a Path,
    row: &'a Row,
    backspin: &'a Path,
}

impl Site<'_> {
    fn native(&self) -> Result<Command> {
        self.reset()?;
        let mut command = self.command(self.row.command[0]);
        command.args(&self.row.command[1..]);
        Ok(command)
    }

    fn record(&self, options: &[&str]) -> Result<Run> {
        self.reset()?;
        let mut command = self.command(self.backspin);
        run(command.args(["record", "--stats", "-o", "trace"]).args(options).args(self.row.command))
    }

    fn replay(&self) -> Result<Run> {
        run(self.command(self.backspin).args(["replay", "-a", "trace"]))
    }

    fn reset(&self) -> Result<()> {
        self.shell(&format!("rm -rf trace; {}", self.row.reset))
    }

    fn shell(&self, script: &str) -> Result<()> {
        let mut shell = self.command("sh");
        shell.env("WORKLOADS", Path::new(REPOSITORY).join("bench/workloads"));
        shell.env("GUESTS", Path::new(REPOSITORY).join("tests/guests"));
        run(shell.args(["-ec", script])).map(drop)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        command_in(self.directory, program)
    }
}

impl Samples {
    fn summarize(&self, row: &Row) -> Result<Figures> {
        let seconds = |runs: &[Run]| median(runs.iter().map(|run| run.seconds).collect());
        let baseline = seconds(if row.pinned { &self.native_on_one_core } else { &self.native });
        let cost = |runs: &[Run]| Cost {
            seconds: seconds(runs),
            ratio: seconds(runs) / baseline,
            peak_bytes: median(runs.iter().map(|run| run.peak_bytes).collect()),
        };
        let recording = |runs: &[Run]| -> Result<Recording> {
            Ok(Recording {
                cost: cost(runs),
                fast_syscalls: statistic(runs, "fast syscalls")?,
                stops: statistic(runs, "ptrace stops")?,
                trace_bytes: statistic(runs, "trace bytes")?,
            })
        };
        let slow = &self.record_slow_path;
        Ok(Figures {
            row: row.name,
            native: cost(&self.native),
            native_on_one_core: row.pinned.then(|| cost(&self.native_on_one_core)),
            record: recording(&self.record)?,
            record_slow_path: (!slow.is_empty()).then(|| recording(slow)).transpose()?,
            replay: cost(&self.replay),
        })
    }
}

/// The median of a figure that `record --stats` prints.
fn statistic(runs: &[Run], name: &str) -> Result<u64> {
    let value = |line: &str| line.split_once(": ").filter(|pair| pair.0 == name)?.1.parse().ok();
    let values: Option<_> = runs.iter().map(|run| run.stderr.lines().find_map(value)).collect();
    values.map(median).with_context(|| format!("--stats printed no {name:?}"))
}
