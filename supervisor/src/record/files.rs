//! A tracee's open files, seen through `/proc`.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use linux_raw_sys::general::AT_FDCWD;
use rustix::fs::{SeekFrom, seek};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use trace_format::{Addr, MAX_PAYLOAD};

use crate::procfs::ProcDir;
use crate::tracee::Task;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(status: &Metadata) -> Self {
        Self { device: status.dev(), inode: status.ino() }
    }
}

/// A path that leads to the file, even if it has been deleted.
pub fn link(task: Task, fd: u32) -> PathBuf {
    task.proc_path(format_args!("fd/{fd}")).into()
}

/// The recorder's way to the file that the task would reach by `name` from the descriptor `directory`.
pub fn link_at(task: Task, directory: i32, name: &[u8]) -> PathBuf {
    // The supervisor would take these to mean itself.
    let own = name
        .strip_prefix(b"/proc/self/")
        .or(name.strip_prefix(b"/dev/").filter(|rest| rest.starts_with(b"fd/")));
    let name = own.unwrap_or(name);
    let base = match directory {
        _ if own.is_some() => task.proc_path(""),
        _ if name.starts_with(b"/") => task.proc_path("root"),
        AT_FDCWD => task.proc_path("cwd/"),
        fd => task.proc_path(format_args!("fd/{fd}/")),
    };
    OsStr::from_bytes(&[base.as_bytes(), name].concat()).into()
}

/// The open file itself. Containers refuse this.
pub fn duplicate(task: Task, fd: u32) -> io::Result<OwnedFd> {
    Ok(pidfd_getfd(task.open_pidfd()?, fd as i32, PidfdGetfdFlags::empty())?)
}

/// Opens it for reading, with an offset of its own.
pub fn reopen(task: Task, fd: u32) -> io::Result<File> {
    File::open(link(task, fd))
}

/// The magic number of the file system that holds a file.
pub fn system_of(link: &Path) -> io::Result<u32> {
    Ok(rustix::fs::statfs(link)?.f_type as u32)
}

pub fn is_open_for_writing(task: Task, fd: u32) -> io::Result<bool> {
    Ok(fs::symlink_metadata(link(task, fd))?.mode() & 0o200 != 0)
}

/// Where one side of `sendfile` or its kin ended. `pointer` is that side's offset argument.
pub fn offset_after_copy(task: Task, fd: u32, pointer: Option<u64>) -> io::Result<u64> {
    match pointer {
        None | Some(0) => Ok(ProcDir::from(task).fd_info(fd)?.position),
        Some(pointer) => task.read_value(Addr(pointer)),
    }
}

/// Passes `take` each offset and its bytes, in pieces that fit an event, up to the file's end.
pub fn read_pieces(
    file: &File,
    range: Range<u64>,
    mut take: impl FnMut(u64, &[u8]),
) -> io::Result<()> {
    let mut buffer =
        vec![0; range.end.saturating_sub(range.start).min(MAX_PAYLOAD as u64) as usize];
    let mut offset = range.start;
    while offset < range.end {
        let wanted = (range.end - offset).min(buffer.len() as u64) as usize;
        let length = file.read_at(&mut buffer[..wanted], offset)?;
        if length == 0 {
            break;
        }
        take(offset, &buffer[..length]);
        offset += length as u64;
    }
    Ok(())
}

/// The same for several ranges, but it skips most of any holes.
pub fn read_data(
    file: &File,
    ranges: &[Range<u64>],
    take: &mut dyn FnMut(u64, &[u8]),
) -> io::Result<()> {
    /// It stays in the CPU's cache. Asking where a hole starts could take as long as the file is.
    const PIECE: u64 = 128 << 10;
    let size = file.metadata()?.len();
    for range in ranges {
        let (mut offset, end) = (range.start, range.end.min(size));
        while let Some(start) = next_data(file, offset).filter(|start| *start < end) {
            offset = end.min(start + PIECE);
            read_pieces(file, start..offset, &mut *take)?;
        }
    }
    Ok(())
}

/// The first offset from this one on that is not in a hole.
pub fn next_data(file: &File, offset: u64) -> Option<u64> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(rustix::io::Errno::NXIO) => None,
        start => Some(start.unwrap_or(offset)),
    }
}

/// The parts of `range` that are not holes in the file.
pub fn data_within(file: &File, range: Range<u64>) -> Vec<Range<u64>> {
    let mut parts = Vec::new();
    let mut offset = range.start;
    while let Some(start) = next_data(file, offset).filter(|start| *start < range.end) {
        offset = seek(file, SeekFrom::Hole(start)).unwrap_or(range.end).max(start + 1);
        parts.push(start..offset.min(range.end));
    }
    parts
}
