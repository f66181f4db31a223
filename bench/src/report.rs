//! The results, as a Markdown table and as JSON.

use std::{fs, thread};

use anyhow::Result;
use backspin_bench::table::{Table, size};

use crate::measure::{Cost, Figures};
use crate::rows::REAL_PROGRAMS;

type Cell = fn(&Figures) -> Option<String>;

const COLUMNS: &[(&str, Cell)] = &[
    ("row", |figures| Some(figures.row.into())),
    ("native", |figures| Some(time(&figures.native))),
    ("on one core", |figures| figures.native_on_one_core.as_ref().map(time)),
    ("record", |figures| Some(ratio(&figures.record.cost))),
    ("record -n", |figures| Some(ratio(&figures.record_slow_path.as_ref()?.cost))),
    ("strace -f", |figures| figures.strace.as_ref().map(ratio)),
    ("other", |figures| figures.other_recorder.as_ref().map(ratio)),
    ("replay", |figures| Some(ratio(&figures.replay))),
    ("stops", |figures| Some(figures.record.stops.to_string())),
    ("stops -n", |figures| Some(figures.record_slow_path.as_ref()?.stops.to_string())),
    ("trace", |figures| Some(size(figures.record.trace_bytes))),
    ("native peak", |figures| Some(size(figures.native.peak_bytes))),
    ("record peak", |figures| Some(size(figures.record.cost.peak_bytes))),
];

const TABLE: Table = Table { first_width: 13, width: 11 };

pub fn print_heading() {
    println!("Ratios are to the native time, on one core where that is given.");
    println!("A peak is the resident size of the largest process.\n");
    TABLE.print_heading(COLUMNS.iter().map(|&(title, _)| title));
}

pub fn print_row(figures: &Figures) {
    TABLE.print_line(COLUMNS.iter().map(|(_, cell)| cell(figures).unwrap_or_default()));
}

pub fn print_geometric_means(results: &[Figures]) {
    let real = || results.iter().filter(|figures| REAL_PROGRAMS.contains(&figures.row));
    let print = |title, ratios: Vec<f64>| {
        let mean = (ratios.iter().map(|it| it.ln()).sum::<f64>() / ratios.len() as f64).exp();
        if !ratios.is_empty() {
            println!("\ngeometric mean of {} real programs, {title}: {mean:.3}×", ratios.len());
        }
    };
    print("record", real().map(|it| it.record.cost.ratio).collect());
    print("other", real().filter_map(|it| Some(it.other_recorder.as_ref()?.ratio)).collect());
}

fn time(cost: &Cost) -> String {
    format!("{:.1} ms", cost.seconds * 1e3)
}

fn ratio(cost: &Cost) -> String {
    format!("{:.2}×", cost.ratio)
}

pub fn json(runs: usize, rows: &[Figures], failed: &[&str]) -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let report = serde_json::json!({
        "cpu": model.map(|(_, name)| name),
        "cores": thread::available_parallelism()?,
        "kernel": rustix::system::uname().release().to_string_lossy(),
        "runs": runs,
        "rows": rows,
        "failed": failed,
    });
    Ok(format!("{report:#}\n"))
}
