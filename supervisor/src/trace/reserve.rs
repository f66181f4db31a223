//! The room that a trace leaves free on its file system, for the program and for everyone else.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::fstatvfs;

/// The default, unless the file system has less than twice this when the recording starts.
const USUAL: u64 = 5_000_000_000;

#[derive(Clone, Copy)]
pub struct Reserve(u64);

impl Reserve {
    /// `file` is any on the trace's file system.
    pub fn new(file: impl AsFd, min_free: Option<u64>) -> Self {
        Self(min_free.unwrap_or_else(|| USUAL.min(free_bytes(file).unwrap_or(0) / 2)))
    }

    /// How much may still be written. It asks afresh each time, since others write there too.
    pub fn room(self, file: impl AsFd) -> u64 {
        let free = free_bytes(file).filter(|_| self.0 != 0);
        free.map_or(u64::MAX, |free| free.saturating_sub(self.0))
    }

    /// What is left of a [`Self::room`] after `bytes` more.
    pub fn spend(self, room: u64, bytes: u64) -> io::Result<u64> {
        room.checked_sub(bytes).ok_or_else(|| {
            let megabytes = self.0.div_ceil(1_000_000);
            io::Error::other(format!(
                "it would leave less than {megabytes} MB free on its disk (--min-free)"
            ))
        })
    }

    pub fn admit(self, file: impl AsFd, bytes: u64) -> io::Result<()> {
        self.spend(self.room(file), bytes).map(drop)
    }
}

/// Some file systems, such as ramfs, do not say.
fn free_bytes(file: impl AsFd) -> Option<u64> {
    let status = fstatvfs(file).ok().filter(|status| status.f_blocks != 0)?;
    Some(status.f_bavail.saturating_mul(status.f_frsize))
}
