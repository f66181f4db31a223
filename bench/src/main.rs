//! The benchmark: `cargo run --release -p backspin-bench -- --help`.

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
    /// Leave out `record -n`, which takes most of the time
    #[arg(long)]
    fast_only: bool,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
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
    if let Some(path) = arguments.json {
        let json = report::json(plan.runs, &results, &failures)?;
        fs::write(&path, json).with_context(|| format!("cannot write {path:?}"))?;
    }
    ensure!(failures.is_empty(), "these rows failed: {}", failures.join(", "));
    Ok(())
}
