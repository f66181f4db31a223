//! The file that a command's `-o` names.

use std::fs::{File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::sys::query;
use crate::trace::{NotATrace, Trace};
use crate::tracee::Signal;

/// Opens it for writing, as private as the trace that it is made from. It never replaces a trace.
pub fn open(path: &Path, options: &mut OpenOptions) -> Result<File> {
    ensure!(
        !holds_a_trace(path),
        "{path:?} is a trace, or part of one; choose another file with -o"
    );
    // A limit on file size is then an error like any other.
    query::set_ignored(Signal::SIGXFSZ.0.into(), true)?;
    match options.write(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(
                "{path:?} exists, and this command overwrites nothing; choose another file with -o"
            )
        }
        file => file.with_context(|| format!("cannot make {path:?} (choose another file with -o)")),
    }
}

fn holds_a_trace(path: &Path) -> bool {
    let Some(path) = path.canonicalize().ok().filter(|path| path.is_file()) else { return false };
    let is_packed = Trace::open(&path).err().is_none_or(|error| !error.is::<NotATrace>());
    is_packed || path.parent().is_some_and(|directory| Trace::open(directory).is_ok())
}
