//! Runs Backspin's tests. Rust's own runner can ignore a test only when it is compiled, but whether a
//! machine has a PMU, a kernel feature or a debugger shows only by trying. Here a test says
//! [`skip!`], and is reported as ignored, with the reason.
//!
//! A test target sets `harness = false`, and starts with `#[macro_use] extern crate test_runner;` and
//! `use test_runner::main;`. Its `#[test]`s then come here, and the command line is the usual one.

use std::cell::Cell;
use std::process::ExitCode;
use std::{env, panic, thread};

use clap::Parser;
#[doc(hidden)]
pub use inventory::submit;
use libtest_mimic::{Arguments, Completion, Failed, Trial};
pub use test_runner_macros::test;

/// Ends the test, which counts as ignored. The arguments are those of `format!`, and say what this
/// machine lacks. It may be called from any function on the test's own thread.
#[macro_export]
macro_rules! skip {
    ($($reason:tt)+) => { $crate::end_as_skipped(format!($($reason)+)) };
}

/// Like [`skip!`], but the test goes on with what it can still check, and may yet fail.
#[macro_export]
macro_rules! skip_part {
    ($($reason:tt)+) => { $crate::note_skipped_part(format!($($reason)+)) };
}

#[doc(hidden)]
pub struct Test {
    pub path: &'static str,
    pub is_ignored: bool,
    pub run: fn() -> ExitCode,
}

inventory::collect!(Test);

struct Skipped(String);

thread_local! {
    static SKIPPED_PART: Cell<Option<String>> = const { Cell::new(None) };
}

#[doc(hidden)]
pub fn end_as_skipped(reason: String) -> ! {
    // Unlike `panic!`, this prints nothing.
    panic::resume_unwind(Box::new(Skipped(reason)))
}

#[doc(hidden)]
pub fn note_skipped_part(reason: String) {
    SKIPPED_PART.set(Some(format!("the rest passed, but {reason}")));
}

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    arguments: Arguments,
    /// Also run the tests that match these
    filters: Vec<String>,
    /// Output is never captured
    #[arg(long)]
    no_capture: bool,
}

pub fn main() -> ExitCode {
    let CommandLine { mut arguments, mut filters, .. } = CommandLine::parse();
    filters.extend(arguments.filter.take());
    let threads = || env::var("RUST_TEST_THREADS").ok()?.parse().ok();
    arguments.test_threads = arguments.test_threads.or_else(threads);
    let is_chosen = |trial: &Trial| {
        let name = trial.name();
        let matches = |it: &String| if arguments.exact { name == it } else { name.contains(it) };
        filters.is_empty() || filters.iter().any(matches)
    };
    let mut trials: Vec<_> = inventory::iter::<Test>().map(Test::trial).filter(is_chosen).collect();
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&arguments, trials).exit_code()
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_crate, name)| name)
    }

    fn trial(&'static self) -> Trial {
        Trial::ignorable_test(self.name(), || self.complete()).with_ignored_flag(self.is_ignored)
    }

    /// Each test has a new thread, since it may change its affinity or leave tracees behind.
    fn complete(&'static self) -> Result<Completion, Failed> {
        let thread = thread::Builder::new().name(self.name().into());
        match thread.spawn(|| ((self.run)(), SKIPPED_PART.take()))?.join() {
            Ok((ExitCode::SUCCESS, None)) => Ok(Completion::Completed),
            Ok((ExitCode::SUCCESS, Some(reason))) => Ok(Completion::ignored_with(reason)),
            Ok(_) => Err("the test returned an error".into()),
            Err(payload) => match payload.downcast::<Skipped>() {
                Ok(skipped) => Ok(Completion::ignored_with(skipped.0)),
                Err(payload) => panic::resume_unwind(payload),
            },
        }
    }
}
