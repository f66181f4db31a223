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
/// A program for an interpreter or a JVM starts too slowly for one run at a time. It gets a hunt with
/// these options.
const HUNT: [&str; 4] = ["--until-fail", "--jobs=8", "--max-time=2m", "--timeout=1m"];
const PYTEST: [&str; 6] = ["python3", "-m", "pytest", "-q", "-p", "no:cacheprovider"];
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
    sources.retain(|source| {
        ["c", "py", "js", "java"].iter().any(|it| source.extension() == Some(it.as_ref()))
    });
    sources.sort();

    let mut failures = Vec::new();
    TABLE.print_heading(
        ["program", "native", "record", "record --chaos", "fixed, --chaos"].into_iter(),
    );
    for source in sources {
        let name =
            source.file_stem().and_then(OsStr::to_str).context("an odd file name")?.to_owned();
        if programs.is_empty() || programs.contains(&name) {
            match corpus.measure(&source, &name) {
                Ok(cells) => TABLE.print_line([name].into_iter().chain(cells)),
                Err(error) => failures.push(format!("{name}: {error:#}")),
            }
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

impl Corpus {
    fn measure(&self, source: &Path, name: &str) -> Result<[String; 4]> {
        let [racy, fixed] = self.build(source, name)?;
        let [racy, fixed] =
            [&racy, &fixed].map(|it| it.iter().map(String::as_str).collect::<Vec<_>>());
        let is_c = source.extension() == Some("c".as_ref());
        let backspin = self.backspin.to_str().context("the binary's path is not UTF-8")?;
        let record = [backspin, "record", "--wait", "-o", "trace", "--keep-failed"];
        let hang = if is_c { HANG_SECONDS } else { "60" };
        let limited = [&record[..], &["--timeout", hang]].concat();
        let (native, _) = self.first_failure(&[&["timeout", hang], &racy[..]].concat())?;
        let (plain, _) = self.first_failure(&[&limited[..], &racy].concat())?;
        let (chaotic, caught) = match is_c {
            true => self.first_failure(&[&limited[..], &["--chaos"], &racy].concat())?,
            false => self.hunt(&[&record[..], &["--chaos"], &HUNT, &racy].concat())?,
        };
        ensure!(caught, "chaos did not catch it: {chaotic}");
        self.run(&[backspin, "replay", "-a", "trace"])?;
        let info: serde_json::Value =
            serde_json::from_slice(&self.run(&[backspin, "traceinfo", "trace"])?)?;
        ensure!(info["status"].as_u64() > Some(0), "the trace holds no failure: {info}");

        self.run(&["rm", "-r", "trace"])?;
        let (runs, jobs) = (format!("--max-runs={}", self.runs), format!("--jobs={}", self.jobs));
        self.run(&[&limited[..], &["--chaos", "--until-fail", &runs, &jobs], &fixed].concat())?;
        Ok([native, plain, chaotic, format!("none in {}", self.runs)])
    }

    /// Returns the commands for the racy form and for the fixed one.
    fn build(&self, source: &Path, name: &str) -> Result<[Vec<String>; 2]> {
        let file = source.file_name().and_then(OsStr::to_str).context("an odd file name")?;
        fs::copy(source, self.directory.path().join(file))?;
        let racy = match source.extension().and_then(OsStr::to_str) {
            Some("py") => [&PYTEST[..], &[file]].concat(),
            Some("js") => vec!["node", file],
            Some("java") => {
                self.run(&["javac", "-Xlint:all", "-Werror", file])?;
                vec!["java", "-XX:-UsePerfData", "-cp", ".", name]
            }
            _ => {
                let guests = Path::new(REPOSITORY).join("tests/guests");
                for flags in [["-UFIXED", "-o", "racy"], ["-DFIXED", "-o", "fixed"]] {
                    let mut compiler = command_in(self.directory.path(), "cc");
                    run(compiler
                        .args(["-O2", "-pthread", "-I"])
                        .arg(&guests)
                        .args(flags)
                        .arg(source))?;
                }
                return Ok(["./racy", "./fixed"].map(|program| vec![program.into()]));
            }
        };
        let fixed = [&["env", "FIXED=1"], &racy[..]].concat();
        Ok([racy, fixed].map(|words| words.into_iter().map(String::from).collect()))
    }

    /// Like [`Self::first_failure`], for a command that repeats the run itself.
    fn hunt(&self, words: &[&str]) -> Result<(String, bool)> {
        self.run(&["rm", "-rf", "trace"])?;
        let hunt = attempt(command_in(self.directory.path(), words[0]).args(&words[1..]))?;
        let number =
            hunt.stderr.split_once("backspin: run ").and_then(|(_, it)| it.split_once(' '));
        Ok(match number {
            Some((number, _)) => (format!("run {number}, {:.1} s", hunt.seconds), true),
            None => (hunt.stderr, false),
        })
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
