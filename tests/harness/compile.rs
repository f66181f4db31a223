//! Compiles the C programs in `guests/`, once for each source and command line.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Run;

pub const GUESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guests");

/// Debug information names the source relative to the current directory.
pub fn compile(compiler: &str, source: &str, flags: &[&str]) -> PathBuf {
    let guests = Path::new(GUESTS).canonicalize().unwrap();
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let mut key = DefaultHasher::new();
    let inputs = [source, "guest.h"].map(|name| fs::read(guests.join(name)).unwrap());
    (compiler, flags, inputs).hash(&mut key);
    let cached = cache.join(format!("{source}-{:016x}", key.finish()));
    if !cached.exists() {
        let scratch = tempfile::tempdir_in(cache).unwrap();
        let output = scratch.path().join("guest");
        Command::new(compiler)
            .current_dir(&guests)
            .args(["-g", "-O1", "-Wall", "-pthread", source])
            .arg(format!("-fdebug-prefix-map={}=.", guests.display()))
            .args(flags)
            .arg("-o")
            .arg(&output)
            .run()
            .succeeds();
        fs::rename(output, &cached).unwrap();
    }
    cached
}
