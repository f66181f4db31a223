//! Measures the longest wait of a thread that wakes every millisecond in a recorded program.

mod rows;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use backspin_bench::process::{Run, command_in, run, run_on_one_core};
use backspin_bench::table::Table;
use backspin_bench::{REPOSITORY, find_or_build};
use clap::Parser;

use rows::{ROWS, Row};

/// How many times its recording's time a replay may take.
const REPLAY_BAR: f64 = 2.0;

/// Runs each row natively on one core, records it and replays it. Fails if a row misses a bar.
#[derive(Parser)]
struct Arguments {
    /// The rows to run [default: all]
    #[arg(value_parser = ROWS.iter().map(|row| row.name).collect::<Vec<_>>())]
    rows: Vec<String>,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { rows, backspin } = Arguments::parse();
    let backspin = find_or_build(backspin)?;
    let table = Table { first_width: 14, width: 11 };
    let titles =
        ["row", "native wait", "wait", "bar", "native", "record", "replay", "longest pause"];
    table.print_heading(titles.into_iter());
    let mut failures = Vec::new();
    for row in ROWS.iter().filter(|row| rows.is_empty() || rows.iter().any(|it| it == row.name)) {
        if !measure(row, &backspin, &table).with_context(|| format!("in row {}", row.name))? {
            failures.push(row.name);
        }
    }
    ensure!(failures.is_empty(), "these missed a bar: {}", failures.join(", "));
    Ok(())
}

/// Prints the row's line, and says whether it met its bars.
fn measure(row: &Row, backspin: &Path, table: &Table) -> Result<bool> {
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    let shell = |script| {
        let mut shell = command_in(home.path(), "sh");
        shell.args(["-ec", script]).env("BACKSPIN", backspin);
        shell.env("WORKLOADS", format!("{REPOSITORY}/bench/workloads"));
        shell.env("GUESTS", format!("{REPOSITORY}/tests/guests"));
        shell
    };
    run(&mut shell(row.setup))?;
    let native = run_on_one_core(&mut shell(row.native))?;
    let recorded = run(&mut shell(row.record))?;
    ensure!(!recorded.stderr.contains("recording has stopped"), "{}", recorded.stderr);
    let replayed = run(&mut shell("$BACKSPIN replay -a trace"))?;
    let wait = longest_wait(&recorded)?;
    ensure!(longest_wait(&replayed)? == wait, "the replay printed another figure");

    let waits = [longest_wait(&native)?, wait, row.bar].map(|it| format!("{it:.0} ms"));
    let times = [&native, &recorded, &replayed].map(|it| format!("{:.2} s", it.seconds));
    let pause = recorded.stderr.lines().find_map(|line| line.strip_prefix("longest pause: "));
    let cells = [row.name.into()].into_iter().chain(waits).chain(times);
    table.print_line(cells.chain([pause.unwrap_or_default().into()]));
    Ok(wait <= row.bar && replayed.seconds <= REPLAY_BAR * recorded.seconds)
}

fn longest_wait(run: &Run) -> Result<f64> {
    let figure =
        |line: &str| line.strip_prefix("longest wait: ")?.strip_suffix(" ms")?.parse().ok();
    let stdout = String::from_utf8_lossy(&run.stdout);
    stdout.lines().find_map(figure).context("the program printed no longest wait")
}
