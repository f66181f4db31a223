//! What an attach costs the program.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use backspin_bench::median;
use backspin_bench::process::run;
use backspin_bench::table::Table;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::site::{Background, Site};

const LONGEST_PAUSE_MS: f64 = 250.0;
const MOST_WHILE_RECORDED: f64 = 1.25;
const MOST_AFTERWARDS: f64 = 1.02;
const TABLE: Table = Table { first_width: 28, width: 9 };

#[derive(clap::Args)]
pub struct Runs {
    /// How often to attach
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

impl Runs {
    pub fn measure_pauses(&self, backspin: &Path) -> Result<()> {
        let site = Site::new(backspin, "cc -O2 -pthread crowded_heap.c -o crowded_heap")?;
        let mut program =
            site.start("waits", site.shell("exec ./crowded_heap").stdin(Stdio::piped()))?;
        let (mut attaching, mut detaching) = (Vec::new(), Vec::new());
        for _ in 0..self.runs {
            longest_wait(&mut program)?;
            let recording = site.attach(&program)?;
            attaching.push(longest_wait(&mut program)?);
            recording.terminate()?;
            detaching.push(longest_wait(&mut program)?);
        }
        judge(
            " ms",
            [
                ("longest wait at attach", attaching, LONGEST_PAUSE_MS),
                ("longest wait at detach", detaching, LONGEST_PAUSE_MS),
            ],
        )
    }

    /// Two servers share a core and take turns, and only one is ever attached to.
    pub fn measure_speed(&self, backspin: &Path) -> Result<()> {
        let (site, allowed) = (Site::new(backspin, "")?, sched_getaffinity(None)?);
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect();
        let start = |name: &str| {
            let options = format!("--port 0 --unixsocket run/{name} --save ''");
            let script = format!("exec taskset -c {} redis-server {options}", cores[0]);
            let mut server = site.start(name, &mut site.shell(&script))?;
            server.wait_until(|_| site.path("run").join(name).exists()).map(|_| server)
        };
        let (_untouched, attached) = (start("untouched")?, start("attached")?);
        let seconds = |name| {
            let load = format!("redis-benchmark -s run/{name} -q -n 30000 -t set,get,incr");
            run(&mut site.shell(&format!("taskset -c {} {load}", cores[cores.len() - 1])))
                .map(|it| it.seconds)
        };
        let (mut recorded, mut afterwards) = (Vec::new(), Vec::new());
        for _ in 0..self.runs {
            let before = seconds("untouched")?;
            let recording = site.attach(&attached)?;
            let while_recorded = seconds("attached")?;
            recording.terminate()?;
            let (after_detach, native) =
                (seconds("attached")?, before.midpoint(seconds("untouched")?));
            recorded.push(while_recorded / native);
            afterwards.push(after_detach / native);
        }
        judge(
            "×",
            [
                ("Redis while it is recorded", recorded, MOST_WHILE_RECORDED),
                ("Redis after the detach", afterwards, MOST_AFTERWARDS),
            ],
        )
    }
}

/// In milliseconds, since this was last asked.
fn longest_wait(program: &mut Background) -> Result<f64> {
    // A wait counts once it has ended.
    std::thread::sleep(Duration::from_millis(100));
    let lines = program.output()?.lines().count();
    program.child.stdin.as_ref().context("it has no input")?.write_all(b"\n")?;
    let output = program.wait_until(|output| output.matches('\n').count() > lines)?;
    Ok(output.lines().last().unwrap_or_default().parse()?)
}

/// Each row has its samples, and the bar for their median.
fn judge(unit: &str, rows: [(&str, Vec<f64>, f64); 2]) -> Result<()> {
    let mut missed = Vec::new();
    TABLE.print_heading(["row", "median", "worst", "bar"].into_iter());
    for (name, samples, bar) in rows {
        let (worst, median) = (samples.iter().copied().fold(0.0, f64::max), median(samples));
        let figures = [median, worst, bar].map(|figure| format!("{figure:.2}{unit}"));
        TABLE.print_line([name.into()].into_iter().chain(figures));
        missed.extend((median > bar).then_some(name));
    }
    ensure!(missed.is_empty(), "these missed their bars: {}", missed.join(", "));
    Ok(())
}
