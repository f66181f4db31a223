//! The file behind an object, and the signs by which a change to it shows.
//!
//! Its times are only signs. Anyone can set the time of modification back, two changes within one
//! tick of the kernel's clock get the same time, and a store through a mapping may get none. Where
//! they leave a doubt, the contents decide.

use std::cell::{Cell, RefCell};
use std::fs::{self, File, Metadata};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use linux_raw_sys::general::TMPFS_MAGIC;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, getrlimit};

use crate::record::files::{self, FileId};
use crate::trace::SETTLED;

/// Longer than any kernel's tick.
pub const TICK: Duration = Duration::from_millis(12);
/// The same, for file systems that keep only seconds.
const COARSEST_TICK: Duration = Duration::from_secs(2);
/// A page stays dirty for half of this, and further stores to it leave the file's times alone.
const WRITEBACK: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
    /// Nobody can set this one, but it also moves with the file's links and mode.
    changed: SystemTime,
}

impl Stamp {
    fn of(status: &Metadata) -> Self {
        let changed =
            UNIX_EPOCH + Duration::new(status.ctime().max(0) as u64, status.ctime_nsec() as u32);
        Self { size: status.size(), modified: (status.mtime(), status.mtime_nsec()), changed }
    }

    fn age(self) -> Duration {
        self.changed.elapsed().unwrap_or_default()
    }
}

pub struct Origin {
    pub path: PathBuf,
    pub file: FileId,
    /// Tells it from a later file with its number, such as the copy that overlayfs makes to write to.
    born: Option<SystemTime>,
    stamp: Cell<Stamp>,
    /// Whether it may change and keep its stamp.
    can_hide_change: Cell<bool>,
    /// Leads to a file that has no name, or is likely to lose it, while that is mapped.
    handle: RefCell<Option<OwnedFd>>,
}

impl Origin {
    pub fn new(path: PathBuf, status: &Metadata) -> Self {
        let (file, born, stamp) = (FileId::of(status), status.created().ok(), Stamp::of(status));
        let tick = if status.ctime_nsec() == 0 { COARSEST_TICK } else { TICK };
        let can_hide_change = Cell::new(stamp.age() < tick);
        Self { path, file, born, stamp: stamp.into(), can_hide_change, handle: None.into() }
    }

    pub fn is(&self, status: &Metadata) -> bool {
        (FileId::of(status), status.created().ok()) == (self.file, self.born)
    }

    pub fn is_settled(&self) -> bool {
        self.stamp.get().age() > SETTLED
    }

    /// Whether its size or its time of modification says that it has changed.
    pub fn looks_changed(&self, status: &Metadata) -> bool {
        let (old, new) = (self.stamp.get(), Stamp::of(status));
        (old.size, old.modified) != (new.size, new.modified)
    }

    pub fn has_stamp(&self, status: &Metadata) -> bool {
        self.stamp.get() == Stamp::of(status)
    }

    pub fn is_surely_unchanged(&self, status: &Metadata) -> bool {
        self.has_stamp(status) && self.shows_changes()
    }

    pub fn shows_changes(&self) -> bool {
        !self.can_hide_change.get()
    }

    /// After a change that has been logged. One from outside may have come before it.
    pub fn restamp(&self, status: &Metadata) {
        self.stamp.set(Stamp::of(status));
        self.can_hide_change.set(true);
    }

    /// `link` leads to the file, which is being mapped.
    pub fn note_mapping(&self, link: &Path, status: &Metadata, shared: bool) {
        let is_nameless = status.nlink() == 0;
        if is_nameless
            || shared
                && (self.stamp.get().age() < WRITEBACK
                    || files::system_of(link).ok() == Some(TMPFS_MAGIC))
        {
            self.can_hide_change.set(true);
        }
        if (is_nameless || self.path.starts_with("/dev/shm")) && self.handle.borrow().is_none() {
            // Half of the descriptors are left for what recording cannot do without.
            let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
            let handle = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            self.handle.replace(handle.ok().filter(|it| (it.as_raw_fd() as u64) < most));
        }
    }

    /// For a file that nothing maps any more.
    pub fn let_go(&self) {
        self.handle.take();
    }

    /// Its present status, if it can still be reached.
    pub fn status(&self) -> Option<Metadata> {
        fs::metadata(self.link()).ok().filter(|status| self.is(status))
    }

    pub fn open(&self) -> Option<File> {
        File::open(self.link()).ok()
    }

    fn link(&self) -> PathBuf {
        let by_handle = |handle: &OwnedFd| format!("/proc/self/fd/{}", handle.as_raw_fd()).into();
        self.handle.borrow().as_ref().map_or_else(|| self.path.clone(), by_handle)
    }
}
