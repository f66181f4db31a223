//! How soon each racy program of `bench/races` fails: natively, recorded, and under `--chaos`.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use backspin_bench::process::{attempt, command_in, run};
use backspin_bench::table::Table;
use backspin_bench::{REPOSITORY, find_or_build};
use clap::Parser;

/// Above the most that chaos delays a run, so only a deadlock takes this long.
const HANG_SECONDS: &str = "5";
const TABLE: Table = Table { first_width: 20, width: 18 };

/// Reports the runs and seconds to each racy program's first failure.
#[derive(Parser)]
struct Arguments {
    /// The programs to run [default: all]
    programs: Vec<String>,
    /// The most runs in each way
    #[arg(long, default_value = "300")]
    runs: u32,
    /// How many recordings of a fixed program to make at once
    #[arg(long, default_value = "16")]
    jobs: u32,
    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "FILE")]
    backspin: Option<PathBuf>,
}

struct Corpus {
    directory: tempfile::TempDir,
    backspin: PathBuf,
    runs: u32,
    jobs: u32,
}

fn main() -> Result<()> {
    let Arguments { programs, runs, jobs, backspin } = Arguments::parse();
    let corpus =
        Corpus { directory: tempfile::tempdir()?, backspin: find_or_build(backspin)?, runs, jobs };
    let files = fs::read_dir(Path::new(REPOSITORY).join("bench/races"))?;
    let mut sources: Vec<_> = files.map(|file| Ok(file?.path())).collect::<Result<_>>()?;
    sources.retain(|source| source.extension() == Some("c".as_ref()));
    sources.sort();

    let mut failures = Vec::new();
    TABLE.print_heading(
        ["program", "native", "record", "record --chaos", "fixed, --chaos"].into_iter(),
    );
    for source in sources {
        let name =
            source.file_stem().and_then(OsStr::to_str).context("an odd file name")?.to_owned();
        if programs.is_empty() || programs.contains(&name) {
            match corpus.measure(&source) {
                Ok(cells) => TABLE.print_line([name].into_iter().chain(cells)),
                Err(error) => failures.push(format!("{name}: {error:#}")),
            }
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

impl Corpus {
    fn measure(&self, source: &Path) -> Result<[String; 4]> {
        let guests = Path::new(REPOSITORY).join("tests/guests");
        for flags in [["-UFIXED", "-o", "racy"], ["-DFIXED", "-o", "fixed"]] {
            let mut compiler = command_in(self.directory.path(), "cc");
            run(compiler.args(["-O2", "-pthread", "-I"]).arg(&guests).args(flags).arg(source))?;
        }
        let backspin = self.backspin.to_str().context("the binary's path is not UTF-8")?;
        let record = [
            backspin,
            "record",
            "--wait",
            "-o",
            "trace",
            "--keep-failed",
            "--timeout",
            HANG_SECONDS,
        ];
        let (native, _) = self.first_failure(&["timeout", HANG_SECONDS, "./racy"])?;
        let (plain, _) = self.first_failure(&[&record[..], &["./racy"]].concat())?;
        let (chaotic, caught) =
            self.first_failure(&[&record[..], &["--chaos", "./racy"]].concat())?;
        ensure!(caught, "chaos did not catch it: {chaotic}");
        self.run(&[backspin, "replay", "-a", "trace"])?;
        let info: serde_json::Value =
            serde_json::from_slice(&self.run(&[backspin, "traceinfo", "trace"])?)?;
        ensure!(info["status"].as_u64() > Some(0), "the trace holds no failure: {info}");

        self.run(&["rm", "-r", "trace"])?;
        let (runs, jobs) = (format!("--max-runs={}", self.runs), format!("--jobs={}", self.jobs));
        self.run(&[&record[..], &["--chaos", "--until-fail", &runs, &jobs, "./fixed"]].concat())?;
        Ok([native, plain, chaotic, format!("none in {}", self.runs)])
    }

    /// Describes it, and says whether there was one.
    fn first_failure(&self, words: &[&str]) -> Result<(String, bool)> {
        self.run(&["rm", "-rf", "trace"])?;
        let began = Instant::now();
        for number in 1..=self.runs {
            if attempt(command_in(self.directory.path(), words[0]).args(&words[1..]))?
                .succeeded()
                .is_err()
            {
                return Ok((format!("run {number}, {:.1} s", began.elapsed().as_secs_f64()), true));
            }
        }
        Ok((format!("none in {}", self.runs), false))
    }

    fn run(&self, words: &[&str]) -> Result<Vec<u8>> {
        Ok(run(command_in(self.directory.path(), words[0]).args(&words[1..]))?.stdout)
    }
}
