//! Attaches to each program at seeded moments, while it is under load.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use backspin_bench::process::run;
use backspin_bench::table::Table;
use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use crate::site::{Background, Site};

/// The program, or else its load, says "ready". Each checks its results once the file `stop` exists.
struct Row {
    name: &'static str,
    setup: &'static str,
    command: &'static str,
    /// A script that runs beside the program, outside the recording, and ends it.
    load: Option<&'static str>,
}

const fn row(name: &'static str, setup: &'static str, command: &'static str) -> Row {
    Row { name, setup, command, load: None }
}

const ROWS: &[Row] = &[
    row("c", "cc -O2 -pthread running.c -lm -o running", "./running race"),
    row("go", "go build running.go", "./running"),
    row("jvm", "javac Running.java", "java -Xmx32m -XX:+UseG1GC Running"),
    row("node", "", "node running.js"),
    row("python", "", "python3 running.py"),
    Row {
        load: Some("redis-load.sh"),
        ..row("redis", "", "redis-server --port 0 --unixsocket socket --save ''")
    },
    Row {
        load: Some("postgres-load.sh"),
        ..row(
            "postgres",
            "initdb --no-sync --auth=trust --username=bench run/cluster",
            "postgres -D run/cluster -k \"$PWD/run\" -h '' -c shared_buffers=16MB -c fsync=off",
        )
    },
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Run these rows [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(ROWS.iter().map(|it| it.name)))]
    rows: Vec<String>,
    /// How often to attach to each
    #[arg(long, value_name = "N", default_value_t = 5)]
    attaches: u32,
    /// Chooses the moments
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// End each attach by killing the tracer, and count how often the program is saved
    #[arg(long)]
    kill_tracer: bool,
    /// Pass an option to `record`, such as --checksum
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    record_option: Vec<String>,
}

impl Arguments {
    pub fn run(&self, backspin: &Path) -> Result<()> {
        let (table, mut failures) = (Table { first_width: 8, width: 40 }, Vec::new());
        table.print_heading(["row", "result"].into_iter());
        for row in
            ROWS.iter().filter(|it| self.rows.is_empty() || self.rows.contains(&it.name.into()))
        {
            let site = Site::new(backspin, row.setup)?;
            let check = if self.kill_tracer { Self::count_survivals } else { Self::check };
            let result = check(self, row, &site).unwrap_or_else(|error| {
                eprintln!("{}: {error:#}\nits files are in {:?}", row.name, site.path(""));
                std::mem::forget(site);
                failures.push(row.name);
                "FAIL".into()
            });
            table.print_line([row.name.into(), result].into_iter());
        }
        ensure!(failures.is_empty(), "these rows failed: {}", failures.join(", "));
        Ok(())
    }

    fn check(&self, row: &Row, site: &Site) -> Result<String> {
        let running = Running::start(row, site)?;
        let mut rng = Rng::with_seed(self.seed);
        for number in 0..self.attaches {
            std::thread::sleep(Duration::from_millis(rng.u64(..200)));
            let (pid, length) = (running.program.child.id(), rng.u32(20..400));
            let record =
                format!("record -o trace-{number} --tree --pid {pid} --duration {length}ms");
            let recorded = run(site.backspin(&record).args(&self.record_option))?;
            ensure!(recorded.stderr.lines().count() == 1, "{}", recorded.stderr);
        }
        let (output, loads) = running.finish(site)?;

        for number in 0..self.attaches {
            let replayed = run(&mut site.backspin(&format!("replay -a trace-{number}")))?;
            let printed = String::from_utf8_lossy(&replayed.stdout);
            let is_true = printed.lines().all(|line| output.contains(line));
            ensure!(is_true, "trace-{number} prints what the program did not:\n{printed}");
        }
        let count = loads.lines().last().filter(|line| line.ends_with("counted"));
        Ok(format!("ok {0}/{0} {1}", self.attaches, count.unwrap_or_default()))
    }

    /// A program that is said to run on has to have the right results.
    fn count_survivals(&self, row: &Row, site: &Site) -> Result<String> {
        let (mut rng, mut survivals) = (Rng::with_seed(self.seed), 0);
        for _ in 0..self.attaches {
            let running = Running::start(row, site)?;
            let mut recording = site.attach(&running.program)?;
            std::thread::sleep(Duration::from_micros(rng.u64(..300_000)));
            kill_process(running.program.tracer()?, Signal::KILL)?;
            if recording.wait_until(|output| output.contains("cut short"))?.contains("runs on") {
                running.finish(site)?;
                survivals += 1;
            }
        }
        Ok(format!("saved {survivals}/{}", self.attaches))
    }
}

struct Running {
    program: Background,
    load: Option<Background>,
}

impl Running {
    fn start(row: &Row, site: &Site) -> Result<Self> {
        let _ = fs::remove_file(site.path("stop"));
        let start = |log, script: String| site.start(log, &mut site.shell(&script));
        let mut program = start("program.log", format!("exec {}", row.command))?;
        let mut load = row.load.map(|it| start("load.log", format!("sh -e {it}"))).transpose()?;
        load.as_mut().unwrap_or(&mut program).wait_until(|output| output.contains("ready\n"))?;
        Ok(Self { program, load })
    }

    /// Gives the outputs of the program and of its load, whose own checks have to pass.
    fn finish(self, site: &Site) -> Result<(String, String)> {
        fs::write(site.path("stop"), "")?;
        let loads = self.load.map(|it| it.finish().context("its load")).transpose()?;
        Ok((self.program.finish().context("the program")?, loads.unwrap_or_default()))
    }
}
