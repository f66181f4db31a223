//! Moves a trace to another directory, which may be on another file system.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use super::contents::scan;
use super::objects::write_to;

/// It replaces nothing in `to`, and after a failure the trace is still whole in `from`.
pub fn relocate(from: &Path, to: &Path) -> io::Result<()> {
    let names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name()));
    let names: Vec<OsString> = names.collect::<io::Result<_>>()?;
    DirBuilder::new().mode(0o700).recursive(true).create(to)?;
    for (done, name) in names.iter().enumerate() {
        if let Err(error) = duplicate(&from.join(name), &to.join(name)) {
            names[..done].iter().for_each(|name| drop(fs::remove_file(to.join(name))));
            return Err(error);
        }
    }
    // The trace is whole in `to`, whatever becomes of these.
    names.iter().for_each(|name| drop(fs::remove_file(from.join(name))));
    let _ = fs::remove_dir(from);
    Ok(())
}

/// A copy keeps the holes, of which a stored object may have terabytes.
fn duplicate(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {}
        linked => return linked,
    }
    let source = File::open(from)?;
    let size = source.metadata()?.len();
    let copy = File::options().write(true).create_new(true).mode(0o600).open(to)?;
    let copied = scan(&source, size, write_to(&copy)).and_then(|_| copy.set_len(size));
    copied.inspect_err(|_| drop(fs::remove_file(to)))
}
