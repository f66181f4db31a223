//! Attaching to real programs: `cargo run --release -p backspin-bench --bin attaching -- --help`.

mod costs;
mod programs;
mod site;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Checks what `record --pid` does to running programs.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    check: Check,
    /// The binary to check [default: a fresh release build]
    #[arg(long, value_name = "FILE", global = true)]
    backspin: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Check {
    /// Attach to real programs again and again, replay each trace, and check the programs' results
    Programs(programs::Arguments),
    /// Measure the pauses at attach and at detach, with a 1 GB heap and 100 threads
    Pauses(costs::Runs),
    /// Measure the speed of Redis on one core, while it is recorded and afterwards
    Speed(costs::Runs),
}

fn main() -> Result<()> {
    let Arguments { check, backspin } = Arguments::parse();
    let backspin = &backspin_bench::find_or_build(backspin)?;
    match check {
        Check::Programs(arguments) => arguments.run(backspin),
        Check::Pauses(runs) => runs.measure_pauses(backspin),
        Check::Speed(runs) => runs.measure_speed(backspin),
    }
}
