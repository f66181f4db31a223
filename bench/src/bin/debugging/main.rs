//! Times gdb's commands on a long run with no syscall, against that run's native time, T.

mod gdb;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use backspin_bench::process::{attempt, command_in, run};
use backspin_bench::table::Table;
use backspin_bench::{REPOSITORY, find_or_build, median};
use clap::Parser;

use self::gdb::Gdb;

const STEPS: usize = 200;
const CHECKPOINTS: usize = 21;

/// Times gdb's commands in both directions, and fails if one misses its bar.
#[derive(Parser)]
struct Arguments {
    /// The length of the program's loop. The bars are meant for the default
    #[arg(long, default_value_t = 1_000_000_000, value_parser = clap::value_parser!(u64).range(1000..))]
    laps: u64,
    /// How many sessions to take the medians of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

#[derive(Clone, Copy)]
enum Bar {
    /// In multiples of T.
    Native(f64),
    Milliseconds(f64),
    None,
}

/// A name, a bar, and the seconds taken.
type Row = (&'static str, Bar, f64);

struct Bench<'a> {
    backspin: &'a Path,
    home: &'a Path,
    laps: u64,
}

fn main() -> Result<()> {
    let Arguments { laps, runs, backspin } = Arguments::parse();
    let backspin = &find_or_build(backspin)?;
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    let bench = Bench { backspin, home: home.path(), laps };
    let source = format!("{REPOSITORY}/bench/workloads/laps.c");
    run(command_in(bench.home, "cc").args(["-O1", "-g", &source, "-o", "laps"]))?;

    let (mut natives, mut sessions) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        let mut native = command_in(bench.home, "./laps");
        natives.push(attempt(native.args([&laps.to_string(), "0"]))?.seconds);
        sessions.push([bench.long_run()?, bench.large_process()?].concat());
    }
    report(median(natives), &sessions)
}

impl Bench<'_> {
    fn debug(&self, laps: u64, megabytes: u64) -> Result<Gdb> {
        let mut record = command_in(self.home, self.backspin);
        attempt(record.args(["record", "./laps", &laps.to_string(), &megabytes.to_string()]))?;
        Gdb::start(self.backspin, self.home)
    }

    fn long_run(&self) -> Result<Vec<Row>> {
        let (gdb, quarter) = (&mut self.debug(self.laps, 0)?, Bar::Native(0.25));
        let [half, last] = [self.laps / 2, self.laps - 1].map(|lap| format!("={lap})"));
        let conditional = format!("break add if lap == {}", self.laps / 2);
        let mut rows = vec![
            ("`continue` to the crash", Bar::Native(1.5), gdb.time("continue", "SIGSEGV")?),
            ("the first `reverse-stepi`", quarter, gdb.time("reverse-stepi", "")?),
        ];
        let steps = steps_back(gdb)?;
        rows.push(("200 more, in all", quarter, steps.iter().sum()));
        rows.push(("the slowest of them", Bar::Milliseconds(50.0), slowest(&steps)));
        gdb.time("continue", "SIGSEGV")?;
        gdb.time("tbreak add", "")?;
        rows.push((
            "`reverse-continue` to a breakpoint",
            quarter,
            gdb.time("reverse-continue", &last)?,
        ));
        rows.push(("`reverse-finish`", quarter, gdb.time("reverse-finish", "add(lap)")?));
        gdb.time("watch -l pointer", "")?;
        let seconds = gdb.time("reverse-continue", "pointer = NULL")?;
        rows.push(("`reverse-continue` to the store", Bar::Native(2.0), seconds));

        gdb.time("delete", "")?;
        gdb.time("run", "_start")?;
        gdb.time(&conditional, "")?;
        rows.push(("`continue` to a condition", Bar::Native(10.0), gdb.time("continue", &half)?));
        gdb.time("continue", "SIGSEGV")?;
        rows.push(("`reverse-continue` to it", Bar::None, gdb.time("reverse-continue", &half)?));
        gdb.time("delete", "")?;
        gdb.time("awatch unused", "")?;
        rows.push(("the second half, watching 8 KB", Bar::None, gdb.time("continue", "SIGSEGV")?));
        Ok(rows)
    }

    /// A checkpoint's `fork` is put off until the process next runs, so a step is timed with it.
    fn large_process(&self) -> Result<Vec<Row>> {
        let gdb = &mut self.debug(1000, 256)?;
        gdb.time("tbreak add", "")?;
        gdb.time("continue", "add (")?;
        let checkpoint = |_| gdb.time("checkpoint\nstepi", "Checkpoint ");
        let checkpoints = (0..CHECKPOINTS).map(checkpoint).collect::<Result<_>>()?;
        gdb.time("continue", "SIGSEGV")?;
        gdb.time("reverse-stepi", "")?;
        Ok(vec![
            ("256 MB: `checkpoint` and a step", Bar::Milliseconds(10.0), median(checkpoints)),
            ("256 MB: the slowest step back", Bar::Milliseconds(50.0), slowest(&steps_back(gdb)?)),
        ])
    }
}

fn steps_back(gdb: &mut Gdb) -> Result<Vec<f64>> {
    let steps = (0..STEPS).map(|_| gdb.time("reverse-stepi", "")).collect();
    gdb.time("frame", "laps.c")?;
    steps
}

fn slowest(seconds: &[f64]) -> f64 {
    seconds.iter().copied().fold(0.0, f64::max)
}

fn report(native: f64, sessions: &[Vec<Row>]) -> Result<()> {
    println!("T = {native:.3} s\n");
    let table = Table { first_width: 34, width: 10 };
    table.print_heading(["command", "time", "over T", "bar"].into_iter());
    let mut missed = Vec::new();
    for (index, &(name, bar, _)) in sessions[0].iter().enumerate() {
        let seconds = median(sessions.iter().map(|rows| rows[index].2).collect());
        let ratio = format!("{:.3}", seconds / native);
        let (ratio, bar, limit) = match bar {
            Bar::Native(times) => (ratio, format!("{times} T"), times * native),
            Bar::Milliseconds(most) => (String::new(), format!("{most} ms"), most / 1e3),
            Bar::None => (ratio, String::new(), f64::INFINITY),
        };
        table.print_line([name.into(), format!("{:.1} ms", seconds * 1e3), ratio, bar].into_iter());
        missed.extend((seconds > limit).then_some(name));
    }
    ensure!(missed.is_empty(), "too slow: {}", missed.join("; "));
    Ok(())
}
