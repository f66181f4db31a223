//! Checks that ten times the work costs about ten times as much to record and to replay.

mod rows;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use backspin_bench::process::{command_in, run};
use backspin_bench::table::{Table, size};
use backspin_bench::{REPOSITORY, find_or_build, median};
use clap::Parser;

use crate::rows::{ROWS, Row};

/// How many times the time and the trace ten times the work may cost.
const BAR: f64 = 13.0;

/// Runs each row, then the same with ten times the work, and compares the costs.
#[derive(Parser)]
struct Arguments {
    /// The rows to run [default: all]
    #[arg(value_parser = ROWS.iter().map(|row| row.name).collect::<Vec<_>>())]
    rows: Vec<String>,
    /// How often to run each row at each size
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

/// Times are in seconds.
struct Cost {
    native: f64,
    record: f64,
    replay: f64,
    trace_bytes: f64,
}

fn main() -> Result<()> {
    let Arguments { rows, runs, backspin } = Arguments::parse();
    let backspin = find_or_build(backspin)?;
    let table = Table { first_width: 14, width: 9 };
    table.print_heading(["row", "work", "native", "record", "replay", "trace"].into_iter());
    let mut failures = Vec::new();
    for row in ROWS.iter().filter(|row| rows.is_empty() || rows.iter().any(|it| it == row.name)) {
        let [small, large] = measure(row, &backspin, runs.get()).context(row.name)?;
        for (amount, cost) in [(row.amount, &small), (10 * row.amount, &large)] {
            let times =
                [cost.native, cost.record, cost.replay].map(|it| format!("{:.0} ms", it * 1e3));
            let cells = [row.name.into(), amount.to_string()].into_iter().chain(times);
            table.print_line(cells.chain([size(cost.trace_bytes as u64)]));
        }
        let ratios = [
            large.native / small.native,
            large.record / small.record,
            large.replay / small.replay,
            large.trace_bytes / small.trace_bytes,
        ];
        let cells = ratios.map(|ratio| format!("{ratio:.1}×"));
        table.print_line([row.name.into(), "10×".into()].into_iter().chain(cells));
        if ratios[1..].iter().any(|ratio| *ratio > BAR) {
            failures.push(row.name);
        }
    }
    ensure!(failures.is_empty(), "these grow more than {BAR} times: {}", failures.join(", "));
    Ok(())
}

/// The median costs at both sizes, which take turns so that a change in load hits both alike.
fn measure(row: &Row, backspin: &Path, runs: usize) -> Result<[Cost; 2]> {
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    let source = format!("{REPOSITORY}/{}", row.source);
    run(command_in(home.path(), "cc").args(["-O2", "-pthread", &source, "-o", "program"]))?;
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..runs {
        for (samples, amount) in samples.iter_mut().zip([row.amount, 10 * row.amount]) {
            samples.push(run_once(row, amount, backspin, home.path())?);
        }
    }
    Ok(samples.map(|samples| {
        let of = |figure: fn(&Cost) -> f64| median(samples.iter().map(figure).collect());
        Cost {
            native: of(|it| it.native),
            record: of(|it| it.record),
            replay: of(|it| it.replay),
            trace_bytes: of(|it| it.trace_bytes),
        }
    }))
}

fn run_once(row: &Row, amount: u64, backspin: &Path, home: &Path) -> Result<Cost> {
    let amount = amount.to_string();
    let arguments = || row.arguments.iter().copied().chain([amount.as_str()]);
    let native = run(command_in(home, home.join("program")).args(arguments()))?;
    let mut record = command_in(home, backspin);
    let recorded =
        run(record.args(["record", "--stats", "-o", "trace", "./program"]).args(arguments()))?;
    ensure!(!recorded.stderr.contains("warning"), "the trace is not whole: {}", recorded.stderr);
    let replayed = run(command_in(home, backspin).args(["replay", "-a", "trace"]))?;
    ensure!(replayed.stdout == recorded.stdout, "the replay printed something else");
    run(command_in(home, backspin).args(["rm", "trace"]))?;
    let figure = |line: &str| line.strip_prefix("trace bytes: ")?.parse().ok();
    Ok(Cost {
        native: native.seconds,
        record: recorded.seconds,
        replay: replayed.seconds,
        trace_bytes: recorded.stderr.lines().find_map(figure).context("--stats printed no size")?,
    })
}
