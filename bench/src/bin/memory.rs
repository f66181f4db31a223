//! Checks that the recorder's own memory is small and does not grow with the length of a run.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use backspin_bench::process::{command_in, run};
use backspin_bench::table::{Table, size};
use backspin_bench::{REPOSITORY, find_or_build};
use clap::Parser;

const LIMIT: u64 = 64_000_000;
/// How full the fixed buffers get depends on timing.
const NOISE: u64 = 4_000_000;

/// A name, a count, and a script that gets the count as `$1`.
const ROWS: &[(&str, u64, &str)] = &[
    ("syscalls", 300_000, "./pipe_loop $1"),
    ("handoffs", 100_000, "./handoffs $1 pipe"),
    ("data", 30, "head -c ${1}M /dev/urandom >/dev/null"),
    ("processes", 200, "for n in $(seq $1); do /bin/true; done"),
    ("files", 50, "for n in $(seq $1); do cp /bin/true t$n; ./t$n; rm t$n; done"),
    ("parallel", 30_000, "for n in $(seq 40); do ./pipe_loop $1 & done; wait"),
    ("large-code", 2, "for n in $(seq $1); do node -e 0; done"),
];

/// Records each row, then the same for ten times as long, and compares the recorder's peaks.
#[derive(Parser)]
struct Arguments {
    /// The rows to run [default: all]
    #[arg(value_parser = ROWS.iter().map(|(name, ..)| *name).collect::<Vec<_>>())]
    rows: Vec<String>,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { rows, backspin } = Arguments::parse();
    let backspin = find_or_build(backspin)?;
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    for guest in ["pipe_loop", "handoffs"] {
        let source = format!("{REPOSITORY}/tests/guests/{guest}.c");
        run(command_in(home.path(), "cc").args(["-O2", "-pthread", &source, "-o", guest]))?;
    }

    let table = Table { first_width: 11, width: 14 };
    table.print_heading(["row", "peak", "10× as long"].into_iter());
    let mut failures = Vec::new();
    for &(name, count, script) in ROWS {
        if rows.is_empty() || rows.iter().any(|chosen| chosen == name) {
            let short = peak(&backspin, home.path(), script, count)?;
            let long = peak(&backspin, home.path(), script, 10 * count)?;
            table.print_line([name.into(), size(short), size(long)].into_iter());
            if short.max(long) > LIMIT || long > short + NOISE {
                failures.push(name);
            }
        }
    }
    ensure!(failures.is_empty(), "too large, or growing: {}", failures.join(", "));
    Ok(())
}

fn peak(backspin: &Path, home: &Path, script: &str, count: u64) -> Result<u64> {
    let mut record = command_in(home, backspin);
    record.args(["record", "--stats", "-o", "trace", "sh", "-ec", script, "sh"]);
    let stats = run(record.arg(count.to_string()))?.stderr;
    run(command_in(home, backspin).args(["rm", "trace"]))?;
    let figure = |line: &str| line.strip_prefix("recorder's peak resident bytes: ")?.parse().ok();
    stats.lines().find_map(figure).context("--stats printed no peak")
}
