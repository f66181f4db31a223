//! Which descriptors the fast path may write to.
//!
//! Two kinds of write need more than a logged result: one to the recorder's stdout or stderr, which
//! replay repeats, and one to a mapped file, which changes memory.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use trace_format::{Stream, digest_words};

/// Higher descriptors are looked up afresh at every write.
const TRACKED: usize = (16 << 10) - 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Unknown,
    /// Neither kind, when it was last looked at.
    Plain,
    /// Only the supervisor gives or removes this class.
    Output(Stream),
}

/// The classes of one descriptor table's entries.
#[repr(C)]
pub struct Descriptors {
    /// All entries from here on are unknown.
    used: AtomicU32,
    classes: [AtomicU8; TRACKED],
}

impl Descriptors {
    #[inline]
    pub fn class(&self, fd: u32) -> Class {
        match self.classes.get(fd as usize).map_or(0, |class| class.load(Relaxed)) {
            1 => Class::Plain,
            2 => Class::Output(Stream::Stdout),
            3 => Class::Output(Stream::Stderr),
            _ => Class::Unknown,
        }
    }

    pub fn set(&self, fd: u32, class: Class) {
        if let Some(entry) = self.classes.get(fd as usize) {
            self.used.fetch_max(fd + 1, SeqCst);
            let code = match class {
                Class::Unknown => 0,
                Class::Plain => 1,
                Class::Output(Stream::Stdout) => 2,
                Class::Output(Stream::Stderr) => 3,
            };
            entry.store(code, SeqCst);
        }
    }

    /// Makes the next write look at the descriptor again, as it may no longer be a plain file.
    #[inline]
    pub fn invalidate(&self, fd: u32) {
        if self.class(fd) == Class::Plain {
            self.set(fd, Class::Unknown);
        }
    }

    pub fn known(&self) -> impl Iterator<Item = (u32, Class)> {
        let used = self.used.load(SeqCst).min(TRACKED as u32);
        (0..used).map(|fd| (fd, self.class(fd))).filter(|(_, class)| *class != Class::Unknown)
    }

    pub fn clear(&self) {
        self.known().for_each(|(fd, _)| self.set(fd, Class::Unknown));
        self.used.store(0, Relaxed);
    }
}

/// The files that only the slow path may change, as counts by hash of device and inode. A collision
/// costs a stop.
#[repr(C)]
pub struct WatchedFiles([AtomicU16; 1 << 14]);

impl WatchedFiles {
    fn count(&self, device: u64, inode: u64) -> &AtomicU16 {
        &self.0[digest_words(&[device, inode]) as usize % self.0.len()]
    }

    pub fn may_contain(&self, device: u64, inode: u64) -> bool {
        self.count(device, inode).load(SeqCst) != 0
    }

    pub fn insert(&self, device: u64, inode: u64) {
        self.count(device, inode).fetch_add(1, SeqCst);
    }

    pub fn remove(&self, device: u64, inode: u64) {
        self.count(device, inode).fetch_sub(1, SeqCst);
    }
}
