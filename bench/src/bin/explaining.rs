//! Times `explain` on a chain of five links, against a plain replay of the stretch that the chain spans.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use backspin_bench::process::{attempt, command_in, run};
use backspin_bench::{REPOSITORY, find_or_build, median};
use clap::Parser;

const LINKS: usize = 5;
const BAR: f64 = 3.0;

/// Times `explain`, and fails if it takes over three times as long as a replay.
#[derive(Parser)]
struct Arguments {
    /// The length of the computation between two links
    #[arg(long, default_value_t = 600_000_000)]
    laps: u64,
    /// How many runs to take the medians of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { laps, runs, backspin } = Arguments::parse();
    let backspin = &find_or_build(backspin)?;
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    let (home, source) = (home.path(), format!("{REPOSITORY}/bench/workloads/far_cause.c"));
    run(command_in(home, "cc").args(["-O1", "-g", &source, "-o", "far_cause"]))?;
    attempt(command_in(home, backspin).args(["record", "./far_cause", &laps.to_string()]))?;

    let (mut replays, mut explanations) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        replays.push(attempt(command_in(home, backspin).args(["replay", "-a"]))?.seconds);
        let mut explain = command_in(home, backspin);
        explanations.push(attempt(explain.args(["explain", "--json", "-o", "report"]))?.seconds);
        let report: serde_json::Value =
            serde_json::from_slice(&std::fs::read(home.join("report"))?)?;
        let links = report["origin"].as_array().map_or(0, Vec::len);
        ensure!(links == LINKS, "the chain has {links} links, not {LINKS}");
    }
    let (replay, explanation) = (median(replays), median(explanations));
    let ratio = explanation / replay;
    println!("replay -a {replay:.2} s, explain {explanation:.2} s: {ratio:.2} times as long");
    ensure!(ratio <= BAR, "the bar is {BAR} times");
    Ok(())
}
