//! The names in a trace directory, and careful ways to open them.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, Dir, Mode, OFlags};
use rustix::io::Errno;
use trace_format::framing::Preamble;

use super::parts::PartName;

pub const EVENTS: &str = "events";
pub const INDEX: &str = "index";
pub const TIME_ZONE: &str = "time-zone";

/// Whether a recorder is still writing the trace at `path`. It holds a lock on the index meanwhile.
pub fn is_being_recorded(path: &Path) -> bool {
    open_regular(CWD, &path.join(INDEX))
        .is_ok_and(|index| matches!(index.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// When the trace at `path`, a directory or a packed file, last grew.
pub fn last_written(path: &Path) -> Option<SystemTime> {
    let Ok(entries) = path.read_dir() else { return path.metadata().ok()?.modified().ok() };
    let of_events = entries.flatten().filter(|entry| {
        let name = entry.file_name();
        name == EVENTS
            || matches!(name.to_str().and_then(PartName::parse), Some(PartName::Segment(_)))
    });
    of_events.filter_map(|entry| entry.metadata().ok()?.modified().ok()).max()
}

/// An open trace directory. It stays the same one if it is renamed, or a link to it is changed.
pub struct Directory {
    handle: OwnedFd,
    /// Where it was when it was opened.
    pub path: PathBuf,
    /// Files that can be read even after a recorder has deleted them.
    held: BTreeMap<String, File>,
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let handle = rustix::fs::open(path, flags, Mode::empty())?;
        Ok(Self { handle, path: path.into(), held: BTreeMap::new() })
    }

    pub fn read(&self, name: &str) -> io::Result<File> {
        self.held
            .get(name)
            .map_or_else(|| open_regular(&self.handle, Path::new(name)), File::try_clone)
    }

    /// A directory that may only be searched has none to show.
    pub fn names(&self) -> Vec<String> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries =
            rustix::fs::openat(&self.handle, ".", flags, Mode::empty()).and_then(Dir::new);
        let entries = entries.into_iter().flatten().map_while(Result::ok);
        entries.filter_map(|entry| Some(entry.file_name().to_str().ok()?.into())).collect()
    }

    /// Keeps these files open in place of any others. Says whether all of them were still there.
    pub fn hold(&mut self, names: &[String]) -> bool {
        self.held.clear();
        names.iter().all(|name| match self.read(name) {
            Ok(file) => self.held.insert(name.clone(), file).is_none(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        })
    }

    pub fn create(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.handle, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Like [`Self::read`], but it refuses a symbolic link.
    pub fn read_itself(&self, name: &str) -> io::Result<File> {
        open_regular_with(&self.handle, Path::new(name), OFlags::NOFOLLOW)
    }

    pub fn contains(&self, name: &str) -> bool {
        rustix::fs::statat(&self.handle, name, rustix::fs::AtFlags::empty()).is_ok()
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.handle, name, rustix::fs::AtFlags::empty())?)
    }

    pub fn link(&self, file: &Path, name: &str) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, file, &self.handle, name, rustix::fs::AtFlags::empty())?)
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.handle, from, &self.handle, to)?)
    }
}

/// A stranger's trace may hold a FIFO or a device under any name: neither may block a reader.
pub fn open_regular(directory: impl AsFd, path: &Path) -> io::Result<File> {
    open_regular_with(directory, path, OFlags::empty())
}

fn open_regular_with(directory: impl AsFd, path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(directory, path, flags, Mode::empty())?);
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}

/// Whether a failure to open or read a file is this process's own, and says nothing of the trace.
fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

/// Blames the trace for `error`, unless that is a shortage.
pub fn blame<E: Into<anyhow::Error>>(
    error: io::Error,
    fault: impl FnOnce(io::Error) -> E,
) -> anyhow::Error {
    if !is_shortage(&error) {
        return fault(error).into();
    }
    anyhow::Error::new(error)
        .context("cannot open a file of the trace (raise `ulimit -n`, or free some memory)")
}

/// Whether a file has the magic of `preamble`, or what damage would leave of it: a start of it,
/// or all but one bit.
pub fn starts_like(file: &File, preamble: Preamble) -> bool {
    let mut magic = preamble.magic;
    let count = read_up_to(file, &mut magic, 0).unwrap_or(0);
    count > 0 && (u64::from_ne_bytes(magic) ^ u64::from_ne_bytes(preamble.magic)).count_ones() <= 1
}

/// Fills as much of `buffer` as the file has at `offset`, and says how much that was.
pub fn read_up_to(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
