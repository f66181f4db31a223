//! Checks that a flight recorder stays level: in disk use, memory and descriptors.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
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
const KEYS: u64 = 100_000;
/// How many requests are sent together.
const BATCH: u32 = 10;

/// Records Redis under load with `--keep-last 10s`, and packs and replays the window again and again.
#[derive(Parser)]
struct Arguments {
    /// How long Redis runs
    #[arg(long, default_value_t = 1800)]
    seconds: u64,
    /// The seconds from one pack to the next
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..))]
    every: u64,
    /// How many requests to send each second [default: as many as Redis answers]
    #[arg(long)]
    rate: Option<u32>,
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
    let Arguments { seconds, every, rate, backspin } = Arguments::parse();
    ensure!(seconds >= 2 * every, "--seconds must leave time for two packs");
    let backspin = &find_or_build(backspin)?;
    let home = tempfile::Builder::new().prefix("backspin-bench-").tempdir()?;
    let (home, began) = (home.path(), Instant::now());
    let record = "record -o trace --keep-last 10s redis-server --port 0 --unixsocket socket --save";
    let server = Background::start(command_in(home, backspin).args(record.split(' ')).arg(""))?;
    let socket = loop {
        match UnixStream::connect(home.join("socket")) {
            Err(_) if began.elapsed() < Duration::from_secs(60) => {
                std::thread::sleep(Duration::from_millis(10))
            }
            connected => break connected.context("Redis did not start")?,
        }
    };
    let load = std::thread::spawn(move || send_requests(socket, rate));
    let tracer = status_field(server.0.id().into(), "TracerPid")?;

    let (table, mut samples) = (Table { first_width: 8, width: 12 }, Vec::new());
    table.print_heading(["seconds", "disk", "memory", "descriptors", "pack", "replay"].into_iter());
    for seconds in (1..=seconds / every).map(|number| number * every) {
        std::thread::sleep(Duration::from_secs(seconds).saturating_sub(began.elapsed()));
        ensure!(!load.is_finished(), "the load has ended: {:?}", load.join());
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

/// Sets and reads random keys until Redis has gone. It first sets them all, so that the heap stays level.
fn send_requests(socket: UnixStream, rate: Option<u32>) -> Result<()> {
    let (mut replies, random) = (BufReader::new(&socket).lines(), RandomState::new());
    let mut exchange = |keys: &mut dyn Iterator<Item = u64>| {
        let pair = |key: u64| {
            let value = random.hash_one(Instant::now());
            format!("SET {key} {value:0100}\r\nSTRLEN {}\r\n", value % KEYS)
        };
        let requests: String = keys.map(pair).collect();
        (&socket).write_all(requests.as_bytes())?;
        for _ in requests.lines() {
            let reply = replies.next().context("Redis has hung up")??;
            ensure!(!reply.starts_with('-'), "Redis says {reply}");
        }
        Ok(())
    };
    (0..KEYS).step_by(1000).try_for_each(|first| exchange(&mut (first..first + 1000)))?;
    loop {
        let began = Instant::now();
        exchange(&mut (0..BATCH / 2).map(|at| random.hash_one((began, at)) % KEYS))?;
        let interval =
            rate.map_or(Duration::ZERO, |it| Duration::from_secs(BATCH.into()) / it.max(1));
        std::thread::sleep(interval.saturating_sub(began.elapsed()));
    }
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
