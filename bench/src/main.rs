//! The benchmark: `cargo run --release -p backspin-bench -- --help`.

mod chart;
mod measure;
mod report;
mod rows;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::rows::{ROWS, Row};

/// Times recording and replay against native runs, as medians of interleaved runs.
#[derive(Parser)]
struct Arguments {
    /// The rows to run [default: all]
    #[arg(value_parser = ROWS.iter().map(|row| row.name).collect::<Vec<_>>())]
    rows: Vec<String>,
    /// How often to run each row in each way
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    /// Leave out `record -n` and `strace -f`, which take most of the time
    #[arg(long)]
    fast_only: bool,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also draw the ratios here, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Also time this recorder, which has rr's command line
    #[arg(long, value_name = "FILE")]
    other: Option<PathBuf>,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let plan = measure::Plan {
        backspin: backspin_bench::find_or_build(arguments.backspin)?,
        runs: arguments.runs.get(),
        slow_path: !arguments.fast_only,
        other: arguments.other.map(std::path::absolute).transpose()?,
    };
    let is_chosen = |row: &&Row| {
        arguments.rows.is_empty() || arguments.rows.iter().any(|name| name == row.name)
    };

    let (mut results, mut failures) = (Vec::new(), Vec::new());
    report::print_heading();
    for row in ROWS.iter().filter(is_chosen) {
        match plan.measure(row) {
            Ok(figures) => {
                report::print_row(&figures);
                results.push(figures);
            }
            Err(error) => {
                eprintln!("{}: {error:#}", row.name);
                failures.push(row.name);
            }
        }
    }
    report::print_geometric_means(&results);
    if let Some(path) = arguments.json {
        let json = report::json(plan.runs, &results, &failures)?;
        fs::write(&path, json).with_context(|| format!("cannot write {path:?}"))?;
    }
    if let Some(path) = arguments.chart {
        fs::write(&path, chart::svg(&results)).with_context(|| format!("cannot write {path:?}"))?;
    }
    ensure!(failures.is_empty(), "these rows failed: {}", failures.join(", "));
    Ok(())
}
