//! What the benchmark and the matrix of programs share.

pub mod process;
pub mod table;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The absolute path of the binary given, or else of a fresh release build.
pub fn find_or_build(backspin: Option<PathBuf>) -> Result<PathBuf> {
    let backspin = backspin.map_or_else(build_backspin, Ok)?;
    backspin.canonicalize().with_context(|| format!("cannot find {backspin:?}"))
}

fn build_backspin() -> Result<PathBuf> {
    let target =
        Path::new(REPOSITORY).join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(REPOSITORY).args(["build", "--release", "-p", "backspin", "--target-dir"]);
    ensure!(cargo.arg(&target).status()?.success(), "cannot build backspin");
    Ok(target.join("release/backspin"))
}

/// Of an even number of values, the upper middle one.
pub fn median<T: PartialOrd>(mut values: Vec<T>) -> T {
    values.sort_by(|a, b| a.partial_cmp(b).expect("measurements are never NaN"));
    values.swap_remove(values.len() / 2)
}
