//! Deletes a trace, and nothing that Backspin did not write.
//!
//! A trace's directory may be one that the recorded program writes to as well, so files are only
//! ever deleted one by one, once their names and their first bytes show whose they are.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use trace_format::framing::Preamble;
use zerocopy::IntoBytes;

use super::NotATrace;
use super::files::{self, EVENTS, INDEX, TIME_ZONE};
use super::objects::{is_copy, is_index};
use super::parts::{PARTIAL_SNAPSHOT, PartName};

/// Deletes a trace that the user has named, even a damaged one. `path` is not a link.
pub fn remove(path: &Path) -> Result<()> {
    let cannot = || format!("cannot remove {path:?}");
    if !path.is_dir() {
        let file = files::open_regular(CWD, path).map_err(|error| NotATrace::new(path, error))?;
        let is_packed = has_preamble(&file, Preamble::PACKED);
        ensure!(is_packed, NotATrace::new(path, "it is some other kind of file"));
        return fs::remove_file(path).with_context(cannot);
    }

    let events = files::open_regular(CWD, &path.join(EVENTS))
        .map_err(|error| NotATrace::for_events(path, error))?;
    let is_stillborn = || is_unwritten(&events) && is_ours(path, INDEX.as_ref());
    ensure!(
        has_preamble(&events, Preamble::CURRENT) || is_stillborn(),
        NotATrace::new(path, "its events file is some other kind of file")
    );
    let names = names_in(path).with_context(cannot)?;
    for name in &names {
        ensure!(
            is_named_as_ours(path, name),
            "{path:?} also holds {name:?}, which Backspin did not write; move that away first"
        );
    }
    names.iter().try_for_each(|name| fs::remove_file(path.join(name))).with_context(cannot)?;
    fs::remove_dir(path).with_context(cannot)
}

/// Deletes the files that a recording has just written to `directory`, and leaves all else there.
pub fn discard(directory: &Path) -> io::Result<()> {
    let mut ours = names_in(directory)?.into_iter().filter(|name| is_ours(directory, name));
    ours.try_for_each(|name| fs::remove_file(directory.join(name)))
}

/// The events file comes last, so that a trace whose removal was interrupted is still known for one.
fn names_in(directory: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == EVENTS);
    Ok(names)
}

fn is_part(name: &str) -> bool {
    name == PARTIAL_SNAPSHOT || PartName::parse(name).is_some()
}

fn is_named_as_ours(directory: &Path, name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| {
        [EVENTS, INDEX, TIME_ZONE].contains(&name) || is_copy(name) || is_part(name)
    }) && directory.join(name).symlink_metadata().is_ok_and(|status| status.is_file())
}

/// Whether a file is as the recorder leaves it. The program may have put its own in its place.
fn is_ours(directory: &Path, name: &OsStr) -> bool {
    let is_as_written = |file: File| match name.to_str() {
        Some(EVENTS) => has_preamble(&file, Preamble::CURRENT) || is_unwritten(&file),
        Some(INDEX) => is_private(&file) && is_index(&file),
        _ => is_private(&file),
    };
    is_named_as_ours(directory, name)
        && files::open_regular(CWD, &directory.join(name)).is_ok_and(is_as_written)
}

/// Whether a file starts with this preamble, of any version and with at most one bit flipped. The
/// zero bytes of the version tell it from a text that starts with the same word.
fn has_preamble(file: &File, expected: Preamble) -> bool {
    let mut found = expected;
    let is_whole = files::read_up_to(file, found.as_mut_bytes(), 0)
        .is_ok_and(|count| count == size_of::<Preamble>());
    let flipped = (u64::from_ne_bytes(found.magic) ^ u64::from_ne_bytes(expected.magic))
        .count_ones()
        + (found.version.get() >> 8).count_ones();
    is_whole && flipped <= 1
}

/// On a full disk, a recording may not have got as far as its first byte.
fn is_unwritten(events: &File) -> bool {
    is_private(events) && events.metadata().is_ok_and(|status| status.len() == 0)
}

fn is_private(file: &File) -> bool {
    file.metadata().is_ok_and(|status| status.permissions().mode() & 0o177 == 0)
}
