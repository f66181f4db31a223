//! The benchmark: `cargo run --release -p backspin-bench -- --help`.

mod measure;
mod process;
mod report;
mod rows;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::rows::{ROWS, Row};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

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
    let backspin = arguments.backspin.map_or_else(build_backspin, Ok)?;
    let plan = measure::Plan {
        backspin: backspin.canonicalize().with_context(|| format!("cannot find {backspin:?}"))?,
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

fn build_backspin() -> Result<PathBuf> {
    let target =
        Path::new(REPOSITORY).join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(REPOSITORY).args(["build", "--release", "-p", "backspin", "--target-dir"]);
    ensure!(cargo.arg(&target).status()?.success(), "cannot build backspin");
    Ok(target.join("release/backspin"))
}
