//! The matrix of programs: `cargo run --release -p backspin-bench --bin matrix -- --help`.

mod check;
mod rows;
mod site;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::{hint, thread};

use anyhow::{Result, ensure};
use backspin_bench::median;
use backspin_bench::table::{Table, size};
use clap::Parser;

use crate::check::Sample;
use crate::rows::{ROWS, Row};
use crate::site::Site;

const TABLE: Table = Table { first_width: 24, width: 9 };
const TITLES: [&str; 6] = ["row", "result", "native", "record", "replay", "trace"];

/// Checks that real programs record with their native results, and replay exactly.
#[derive(Parser)]
struct Arguments {
    /// Run the rows whose names start with one of these [default: all]
    rows: Vec<String>,
    /// Run only the quick rows
    #[arg(long)]
    quick: bool,
    /// How often to record and replay each row
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    /// Keep every core busy meanwhile
    #[arg(long)]
    load: bool,
    /// Pass an option to `record`, such as --checksum
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    record_option: Vec<String>,
    /// Work in DIR/ROW, and leave the last trace and outputs there. A row is set up only once
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// The binary to check [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let rows = arguments.chosen_rows()?;
    let backspin = backspin_bench::find_or_build(arguments.backspin.clone())?;
    if arguments.load {
        for _ in 0..thread::available_parallelism()?.get() {
            thread::spawn(|| {
                loop {
                    hint::spin_loop()
                }
            });
        }
    }

    TABLE.print_heading(TITLES.into_iter());
    let mut failures = Vec::new();
    for row in rows {
        if row.needs_root && !rustix::process::geteuid().is_root() {
            print_row(row, "needs root".into(), &[]);
            continue;
        }
        let mut samples = Vec::new();
        let outcome = arguments.run_row(row, &backspin, &mut samples);
        let verdict = if outcome.is_ok() { "ok" } else { "FAIL" };
        print_row(row, format!("{verdict} {}/{}", samples.len(), arguments.repeat), &samples);
        if let Err(error) = outcome {
            eprintln!("{}: {error:#}", row.name);
            failures.push(row.name);
        }
    }
    ensure!(failures.is_empty(), "these rows failed: {}", failures.join(", "));
    Ok(())
}

impl Arguments {
    fn chosen_rows(&self) -> Result<Vec<&'static Row>> {
        let names: Vec<_> = ROWS.iter().map(|row| row.name).collect();
        for start in &self.rows {
            let is_known = names.iter().any(|name| name.starts_with(start));
            ensure!(is_known, "no row starts with {start:?}; the rows are {}", names.join(", "));
        }
        let is_named = |row: &&Row| {
            self.rows.is_empty() || self.rows.iter().any(|start| row.name.starts_with(start))
        };
        Ok(ROWS.iter().filter(is_named).filter(|row| row.quick || !self.quick).collect())
    }

    /// Adds a sample for each run that passes, and stops at the first that does not.
    fn run_row(&self, row: &Row, backspin: &Path, samples: &mut Vec<Sample>) -> Result<()> {
        let site = Site::new(row, backspin, self.keep.as_deref())?;
        let native = site.native()?;
        for _ in 0..self.repeat.get() {
            samples.push(check::record_and_replay(&site, &native, &self.record_option)?);
        }
        Ok(())
    }
}

fn print_row(row: &Row, result: String, samples: &[Sample]) {
    let figures = samples.first().map(|first| {
        let ratio = |seconds: fn(&Sample) -> f64| {
            format!("{:.2}×", median(samples.iter().map(seconds).collect()) / first.native_seconds)
        };
        [
            format!("{:.2} s", first.native_seconds),
            ratio(|sample| sample.record_seconds),
            ratio(|sample| sample.replay_seconds),
            size(median(samples.iter().map(|sample| sample.trace_bytes).collect())),
        ]
    });
    TABLE.print_line([row.name.into(), result].into_iter().chain(figures.unwrap_or_default()));
}
