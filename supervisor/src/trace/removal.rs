//! Deletes a trace, and nothing that is not one.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use trace_format::framing::Preamble;

use super::NotATrace;
use super::files::{self, EVENTS, INDEX};
use super::objects::is_copy;

/// It works on a damaged trace too. `path` is not a link.
pub fn remove(path: &Path) -> Result<()> {
    let cannot = || format!("cannot remove {path:?}");
    if !path.is_dir() {
        let file = files::open_regular(CWD, path).map_err(|error| NotATrace::new(path, error))?;
        let is_packed = files::starts_like(&file, Preamble::PACKED);
        ensure!(is_packed, NotATrace::new(path, "it is some other kind of file"));
        return fs::remove_file(path).with_context(cannot);
    }

    // On a full disk, a recording may not have got as far as its first byte.
    let events = files::open_regular(CWD, &path.join(EVENTS))
        .map_err(|error| NotATrace::for_events(path, error))?;
    let is_events = events.metadata()?.len() == 0 || files::starts_like(&events, Preamble::CURRENT);
    ensure!(is_events, NotATrace::new(path, "its events file is some other kind of file"));
    let names =
        fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    for name in &names {
        ensure!(
            name.to_str().is_some_and(|name| name == EVENTS || name == INDEX || is_copy(name)),
            "{path:?} also holds {name:?}, which Backspin did not write; move that away first"
        );
    }
    names.iter().try_for_each(|name| fs::remove_file(path.join(name))).with_context(cannot)?;
    fs::remove_dir(path).with_context(cannot)
}
