//! Times the way to any moment of a long recording that was made with no option.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use backspin_bench::process::{attempt, command_in, run};
use backspin_bench::table::{Table, size};
use backspin_bench::{REPOSITORY, find_or_build};
use clap::Parser;

/// Records a service that crashes, and fails if gdb takes longer than its bar to reach a moment.
#[derive(Parser)]
struct Arguments {
    /// How long the service runs. The bar for the middle of the run is meant for the default
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(2..))]
    seconds: u32,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { seconds, backspin } = Arguments::parse();
    let backspin = &find_or_build(backspin)?;
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    let (home, source) = (home.path(), format!("{REPOSITORY}/bench/workloads/churning.c"));
    run(command_in(home, "cc").args(["-O1", "-g", "-pthread", &source, "-o", "churning"]))?;
    attempt(command_in(home, backspin).args(["record", "./churning", &seconds.to_string()]))?;
    let info: serde_json::Value =
        serde_json::from_slice(&run(command_in(home, backspin).arg("traceinfo"))?.stdout)?;
    let figure = |name: &str| info[name].as_u64().context("traceinfo lacks a figure");
    println!("{} snapshots, {}\n", figure("snapshots")?, size(figure("bytes")?));

    let two_thirds = (figure("events")? * 2 / 3).to_string();
    let to_the_store = ["watch -l destination", "reverse-continue"];
    let rows = [
        ("`replay -e`, `bt`", 1.8, time(backspin, home, &["-e"], &["bt"], "main")?),
        (
            "`replay -g` to two thirds, `bt`",
            9.0,
            time(backspin, home, &["-g", &two_thirds], &["bt"], "#1")?,
        ),
        (
            "`replay -e`, back to the store",
            12.0,
            time(backspin, home, &["-e"], &to_the_store, "misdirect")?,
        ),
    ];
    let table = Table { first_width: 32, width: 8 };
    table.print_heading(["command", "time", "bar"].into_iter());
    for (name, bar, seconds) in rows {
        table.print_line([name.into(), format!("{seconds:.2} s"), format!("{bar} s")].into_iter());
    }
    let missed: Vec<_> = rows.iter().filter(|(_, bar, time)| time > bar).map(|row| row.0).collect();
    ensure!(missed.is_empty(), "too slow: {}", missed.join("; "));
    Ok(())
}

/// The seconds that a whole session takes. It must print `expected`.
fn time(
    backspin: &Path,
    home: &Path,
    options: &[&str],
    commands: &[&str],
    expected: &str,
) -> Result<f64> {
    let mut replay = command_in(home, backspin);
    replay.arg("replay").args(options).args(["--", "-batch"]);
    let session = run(replay.args(commands.iter().flat_map(|command| ["-ex", command])))?;
    let printed = String::from_utf8_lossy(&session.stdout);
    ensure!(printed.contains(expected), "{commands:?} did not print {expected:?}:\n{printed}");
    Ok(session.seconds)
}
