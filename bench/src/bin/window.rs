//! Checks that a flight recorder stays level: in disk use, memory and descriptors.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use backspin_bench::find_or_build;
use backspin_bench::process::{command_in, run};
use backspin_bench::table::{Table, size};
use clap::Parser;
use rustix::process::{Pid, Signal, kill_process_group};

/// How far the most of the second half may lie above that of the first. The window itself varies.
const TOLERANCE: f64 = 1.5;

/// Records Redis under load with `--keep-last 10s`, and packs and replays the window again and again.
#[derive(Parser)]
struct Arguments {
    /// How many packs to take
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(2..))]
    packs: u32,
    /// The seconds from one to the next
    #[arg(long, default_value_t = 60)]
    every: u64,
    /// The binary to check [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

/// Dropping it ends its process group.
struct Background(Child);

impl Background {
    fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::null()).process_group(0).spawn()?))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

fn main() -> Result<()> {
    let Arguments { packs, every, backspin } = Arguments::parse();
    let backspin = &find_or_build(backspin)?;
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    let (home, began) = (home.path(), Instant::now());
    let record = "record -o trace --keep-last 10s redis-server --port 0 --unixsocket socket --save";
    let server = Background::start(command_in(home, backspin).args(record.split(' ')).arg(""))?;
    while !home.join("socket").exists() {
        ensure!(began.elapsed() < Duration::from_secs(30), "Redis did not start");
        std::thread::sleep(Duration::from_millis(10));
    }
    let load = "-s socket -l -q -r 100000 -d 100 -t set,get,incr";
    let _load = Background::start(command_in(home, "redis-benchmark").args(load.split(' ')))?;
    let tracer = status_field(server.0.id().into(), "TracerPid")?;

    let (table, mut samples) = (Table { first_width: 8, width: 12 }, Vec::new());
    table.print_heading(["seconds", "disk", "memory", "descriptors", "pack", "replay"].into_iter());
    for seconds in (1..=packs).map(|number| u64::from(number) * every) {
        std::thread::sleep(Duration::from_secs(seconds).saturating_sub(began.elapsed()));
        let (disk, memory) = (disk_use(&home.join("trace"))?, status_field(tracer, "VmRSS")? << 10);
        let descriptors = fs::read_dir(format!("/proc/{tracer}/fd"))?.count() as u64;
        let packing = run(command_in(home, backspin).args(["pack", "-o", "pack", "trace"]))?;
        let replay = run(command_in(home, backspin).args(["replay", "-a", "pack"]))?;
        ensure!(replay.stderr.contains("while the recording went on"), "{}", replay.stderr);
        fs::remove_file(home.join("pack"))?;
        let times = [packing.seconds, replay.seconds].map(|seconds| format!("{seconds:.1} s"));
        let figures = [seconds.to_string(), size(disk), size(memory), descriptors.to_string()];
        table.print_line(figures.into_iter().chain(times));
        samples.push([disk, memory, descriptors]);
    }
    let (early, late) = samples.split_at(samples.len() / 2);
    for (column, name) in ["disk use", "memory", "descriptors"].into_iter().enumerate() {
        let [early, late] =
            [early, late].map(|half| half.iter().map(|it| it[column]).max().unwrap_or(0));
        ensure!(late as f64 <= early as f64 * TOLERANCE, "the recorder's {name} grew");
    }
    Ok(())
}

fn status_field(pid: u64, name: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = |line: &str| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok();
    status.lines().find_map(value).with_context(|| format!("process {pid} has no {name}"))
}

/// A file may go while this looks.
fn disk_use(directory: &Path) -> Result<u64> {
    Ok(fs::read_dir(directory)?.flatten().flat_map(|file| file.metadata()).map(|it| it.len()).sum())
}
