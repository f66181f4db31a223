//! The file that a command's `-o` names.
//!
//! It is as private as the trace that it is made from, and it gets its name only once it is whole.
//! Until then it has none, so neither a signal nor a full disk leaves anything half written.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, AtFlags, CWD, access, linkat};
use tempfile::{NamedTempFile, TempPath};

use crate::sys::{process, query};
use crate::trace::{NotATrace, Trace};
use crate::tracee::Signal;

pub struct Output {
    pub file: File,
    name: Name,
}

/// What becomes of the file once it is whole.
enum Name {
    New(PathBuf),
    Replacing(PathBuf),
    /// It is a pipe, a device or this process's own output, and was written in place.
    Stream,
}

impl Output {
    /// For a path at which there must be nothing yet.
    pub fn new(path: &Path) -> Result<Self> {
        ensure!(
            path.symlink_metadata().is_err(),
            "{path:?} exists, and this command overwrites nothing; choose another file with -o"
        );
        let file = unnamed_beside(path).with_context(|| cannot_make(path))?;
        Ok(Self { file, name: Name::New(path.into()) })
    }

    /// For a path that may have an older file, as long as that is no trace.
    pub fn replacing(path: &Path) -> Result<Self> {
        let Ok(older) = fs::metadata(path) else { return Self::new(path) };
        ensure!(
            !holds_a_trace(path),
            "{path:?} is a trace, or part of one; choose another file with -o"
        );
        let open = || -> io::Result<Self> {
            if let Some(file) = own_stream(&older) {
                return Ok(Self { file, name: Name::Stream });
            }
            if !older.is_file() {
                return Ok(Self {
                    file: File::options().write(true).open(path)?,
                    name: Name::Stream,
                });
            }
            let path = path.canonicalize()?;
            access(&path, Access::WRITE_OK)?;
            Ok(Self { file: unnamed_beside(&path)?, name: Name::Replacing(path) })
        };
        open().with_context(|| cannot_make(path))
    }

    /// Whether it is a pipe, a device or this process's own output.
    pub fn is_stream(&self) -> bool {
        matches!(self.name, Name::Stream)
    }

    /// Gives the file its name. The command has then done its work, so signals stay blocked.
    pub fn publish(self) -> Result<()> {
        let (Name::New(path) | Name::Replacing(path)) = &self.name else { return Ok(()) };
        let publish = || -> io::Result<()> {
            self.file.sync_data()?;
            process::block_signals(u64::MAX)?;
            let named = link_or_copy(&self.file, directory_of(path))?;
            match self.name {
                Name::Replacing(_) => Ok(named.persist(path)?),
                _ => Ok(named.persist_noclobber(path)?),
            }
        };
        publish().with_context(|| cannot_make(path))
    }
}

fn cannot_make(path: &Path) -> String {
    format!("cannot make {path:?} (choose another file with -o)")
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

fn unnamed_beside(path: &Path) -> io::Result<File> {
    // A limit on file size is then an error like any other.
    query::set_ignored(Signal::SIGXFSZ.0.into(), true)?;
    let file = tempfile::tempfile_in(directory_of(path))?;
    // A file system that has no modes refuses this.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// Only a file system with `O_TMPFILE`, which NFS lacks, can give a name to a file that has none.
fn link_or_copy(mut file: &File, directory: &Path) -> io::Result<TempPath> {
    let source = format!("/proc/self/fd/{}", file.as_raw_fd());
    let link = |name: &Path| Ok(linkat(CWD, &source, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    if let Ok(linked) = tempfile::Builder::new().make_in(directory, link) {
        return Ok(linked.into_temp_path());
    }
    let mut copy = NamedTempFile::new_in(directory)?;
    io::Seek::rewind(&mut file)?;
    io::copy(&mut file, copy.as_file_mut())?;
    copy.as_file().sync_data()?;
    Ok(copy.into_temp_path())
}

/// This process's stdout or stderr, if that is the file, as it is for `/dev/stdout`.
fn own_stream(file: &Metadata) -> Option<File> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let streams = [stdout.as_fd(), stderr.as_fd()].map(|it| it.try_clone_to_owned());
    streams.into_iter().flatten().map(File::from).find(|stream| {
        stream.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (file.dev(), file.ino()))
    })
}

fn holds_a_trace(path: &Path) -> bool {
    let Some(path) = path.canonicalize().ok().filter(|path| path.is_file()) else { return false };
    let is_packed = Trace::open(&path).err().is_none_or(|error| !error.is::<NotATrace>());
    is_packed || path.parent().is_some_and(|directory| Trace::open(directory).is_ok())
}
