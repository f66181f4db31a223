//! Runs a row in each way in turn, so that a change in the machine's load hits all ways alike.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use backspin_bench::process::{Run, command_in, run, run_on_one_core};
use backspin_bench::{REPOSITORY, median};
use serde::Serialize;

use crate::rows::Row;

pub struct Plan {
    pub backspin: PathBuf,
    pub runs: usize,
    pub slow_path: bool,
    /// Another recorder, with rr's command line.
    pub other: Option<PathBuf>,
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
    /// `strace -f`, as what plain ptrace costs.
    pub strace: Option<Cost>,
    pub other_recorder: Option<Cost>,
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
    strace: Vec<Run>,
    other_recorder: Vec<Run>,
}

impl Plan {
    pub fn measure(&self, row: &Row) -> Result<Figures> {
        let directory = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
        let site = Site { directory: directory.path(), row, backspin: &self.backspin };
        site.shell(row.setup)?;
        // Warms the caches.
        site.run(&[], run)?;

        let mut samples = Samples::default();
        for _ in 0..self.runs {
            samples.native.push(site.run(&[], run)?);
            if row.pinned {
                samples.native_on_one_core.push(site.run(&[], run_on_one_core)?);
            }
            let (recorded, replayed) = (site.record(&[])?, site.replay()?);
            ensure!(replayed.stdout == recorded.stdout, "the replay printed something else");
            samples.record.push(recorded);
            samples.replay.push(replayed);
            if self.slow_path {
                samples.record_slow_path.push(site.record(&["-n"])?);
                samples
                    .strace
                    .push(site.run(&["strace", "-f", "-o", "/dev/null"].map(OsStr::new), run)?);
            }
            if let Some(other) = &self.other {
                let words = [other.as_os_str(), "record".as_ref(), "-o".as_ref(), "trace".as_ref()];
                samples.other_recorder.push(site.run(&words, run)?);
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
    /// Runs the row's command after the words of `prefix`, beside its client.
    fn run(&self, prefix: &[&OsStr], how: fn(&mut Command) -> Result<Run>) -> Result<Run> {
        self.reset()?;
        let offline =
            ["unshare", "--map-current-user", "--net"].iter().filter(|_| self.row.offline);
        let mut words = offline
            .map(OsStr::new)
            .chain(prefix.iter().copied())
            .chain(self.row.command.iter().map(OsStr::new));
        let mut command = self.command(words.next().context("the row has no command")?);
        command.args(words);
        if self.row.client.is_empty() {
            return how(&mut command);
        }
        thread::scope(|scope| {
            let client = scope.spawn(|| self.shell(self.row.client));
            let finished = how(&mut command)?;
            client.join().expect("running a script does not panic").context("the client")?;
            Ok(finished)
        })
    }

    fn record(&self, options: &[&str]) -> Result<Run> {
        let words = ["record", "--stats", "-o", "trace"].iter().chain(options).map(OsStr::new);
        self.run(&[self.backspin.as_os_str()].into_iter().chain(words).collect::<Vec<_>>(), run)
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
            // The tracer is no child of the benchmark's, and so is not in what `wait4` reports.
            let (cost, tracer) = (cost(runs), statistic(runs, "recorder's peak resident bytes")?);
            Ok(Recording {
                cost: Cost { peak_bytes: cost.peak_bytes.max(tracer), ..cost },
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
            strace: (!self.strace.is_empty()).then(|| cost(&self.strace)),
            other_recorder: (!self.other_recorder.is_empty()).then(|| cost(&self.other_recorder)),
        })
    }
}

/// The median of a figure that `record --stats` prints.
fn statistic(runs: &[Run], name: &str) -> Result<u64> {
    let value = |line: &str| line.split_once(": ").filter(|pair| pair.0 == name)?.1.parse().ok();
    let values: Option<_> = runs.iter().map(|run| run.stderr.lines().find_map(value)).collect();
    values.map(median).with_context(|| format!("--stats printed no {name:?}"))
}
