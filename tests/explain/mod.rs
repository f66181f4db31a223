//! `backspin explain`, on a corpus of failures in four languages.

mod causes;
mod commands;

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::{Run, Sandbox};

const CORPUS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/explain/corpus");

/// A source file of the corpus, and the command that builds it, less `-o` and the file.
#[derive(Clone, Copy, Debug)]
struct Build(&'static str, &'static [&'static str]);

const C: [Build; 2] = [
    Build("failures.c", &["cc", "-g", "-O0", "-pthread"]),
    Build("failures.c", &["cc", "-g", "-O2", "-pthread"]),
];

/// Builds once for each source and command. Tests that want the same build wait for the first.
fn built(Build(source, command): Build) -> PathBuf {
    let (corpus, cache) =
        (Path::new(CORPUS).canonicalize().unwrap(), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let mut key = DefaultHasher::new();
    (&corpus, command, fs::read(corpus.join(source)).unwrap()).hash(&mut key);
    let program = cache.join(format!("{source}-{:016x}", key.finish()));
    let lock = File::create(program.with_added_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !program.exists() {
        let (scratch, mut compiler) =
            (program.with_added_extension("new"), Command::new(command[0]));
        compiler.args(&command[1..]).arg("-o").arg(&scratch).arg(corpus.join(source));
        compiler.env("GOCACHE", cache.join("go")).run().succeeds();
        fs::rename(scratch, &program).unwrap();
    }
    program
}

/// A sandbox that has the build as `./failures`.
fn sandbox_with(build: Build) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&built(build), "failures");
    sandbox
}

fn report(sandbox: &Sandbox, options: &[&str]) -> Value {
    let run = sandbox.backspin(&["explain", "--json"]).args(options).run().succeeds();
    serde_json::from_str(&run.stdout).unwrap_or_else(|error| panic!("{error}: {run}"))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The program's own functions in a site's stack, innermost first.
fn own_functions(site: &Value) -> Vec<&str> {
    let own = list(&site["backtrace"]).iter().filter(|frame| frame["runtime"] == false);
    own.filter_map(|frame| frame["function"].as_str()).collect()
}

/// Whether a site is in the function, whatever its namespace, or in code that it has called.
fn is_in(site: &Value, function: &str) -> bool {
    own_functions(site).iter().any(|name| name.rsplit([':', '.']).next() == Some(function))
}
