//! The registry of everything that has been mapped.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use trace_format::syscalls::{FileCall, Handler};
use trace_format::{Bytes, Event, ObjectId};

use crate::cpu::Shown;
use crate::record::arena::Slots;
use crate::record::files::{self, FileId};
use crate::record::journal::{self, Journal};
use crate::record::model::{Thread, Threads};
use crate::record::pending::Pending;
use crate::record::table::Table;
use crate::rewrite::{self, Hazards};
use crate::sys::arena::MappedFile;
use crate::trace::Ticket;

/// How many files stay known while nothing maps them, so that the next process need not copy them.
const MAX_IDLE_FILES: usize = 512;
/// A `splice` into a file may be waiting for input that only the mapper can let come.
const LONGEST_WAIT_FOR_WRITERS: Duration = Duration::from_secs(2);

/// Changes whenever a file does, other than through a mapping.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    fn of(status: &Metadata) -> Self {
        Self { size: status.size(), modified: (status.mtime(), status.mtime_nsec()) }
    }
}

pub struct Object {
    pub id: ObjectId,
    /// For a file: where it was, and which it is.
    pub origin: Option<(PathBuf, FileId)>,
    stamp: Cell<Stamp>,
    /// The copying of its first contents into the trace.
    copy: Option<Ticket>,
    mutable: Cell<bool>,
    /// How many writes have reached it by a descriptor.
    writes: Cell<u32>,
    hazards: OnceCell<Hazards>,
}

impl Object {
    /// Whether the recording changes it, so that all who map it must take turns.
    pub fn is_mutable(&self) -> bool {
        self.mutable.get()
    }

    pub fn make_mutable(&self) {
        self.mutable.set(true);
    }

    /// It must not change while this is pending.
    pub fn pending_copy(&self) -> Option<Pending> {
        self.copy.clone().and_then(journal::pending)
    }

    /// Returns how many writes there were before this one.
    pub fn count_write(&self) -> u32 {
        self.writes.replace(self.writes.get().wrapping_add(1))
    }

    pub fn size(&self) -> u64 {
        self.stamp.get().size
    }

    pub fn matches(&self, status: &Metadata) -> bool {
        self.stamp.get() == Stamp::of(status)
    }

    /// After a change that has been logged.
    pub fn restamp(&self, status: &Metadata) {
        self.stamp.set(Stamp::of(status));
    }

    /// `link` leads to its file.
    pub fn hazards(&self, link: &Path, cpu: Shown) -> io::Result<&Hazards> {
        if self.hazards.get().is_none() && self.size() != 0 {
            let file = File::open(link)?;
            let contents = MappedFile::new(&file, file.metadata()?.size() as usize)?;
            let scan = || rewrite::scan(&contents, cpu, || contents.forget_pages());
            return Ok(self.hazards.get_or_init(scan));
        }
        Ok(self.hazards.get_or_init(Hazards::default))
    }
}

/// An IPC namespace, and the id that a System V segment has there.
type SegmentId = (Option<crate::procfs::Namespace>, u32);

pub struct Objects {
    slots: Rc<Slots>,
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    /// Every object that has not been retired.
    all: RefCell<Vec<Rc<Object>>>,
    files: Table<FileId, Rc<Object>>,
    expected: RefCell<Vec<Weak<Expected>>>,
    /// System V segments, which outlive their mappings.
    segments: Table<SegmentId, Rc<Object>>,
    last_id: Cell<u32>,
}

/// A file that is about to be mapped. While this exists, no write to it begins.
pub struct Expected {
    file: FileId,
    slots: Rc<Slots>,
}

impl Objects {
    pub fn new(slots: Rc<Slots>, threads: Rc<Threads>, journal: Rc<Journal>) -> Self {
        let (all, files, expected, segments, last_id) = Default::default();
        Self { slots, threads, journal, all, files, expected, segments, last_id }
    }

    pub fn file(&self, file: FileId) -> Option<Rc<Object>> {
        self.files.get(file).map(|object| object.clone())
    }

    pub fn segment(&self, id: SegmentId) -> Option<Rc<Object>> {
        self.segments.get(id).map(|object| object.clone())
    }

    /// Takes a file away from the fast path. Nothing logs the writes that are under way, so the copy
    /// must hold them whole: the mapping has to wait for them if there are any.
    pub fn expect(&self, file: FileId) -> (Rc<Expected>, Option<Pending>) {
        self.slots.commons().watched.insert(file.device, file.inode);
        self.slots.invalidate_descriptors();
        let expected = Rc::new(Expected { file, slots: self.slots.clone() });
        self.expected.borrow_mut().retain(|other| other.strong_count() != 0);
        self.expected.borrow_mut().push(Rc::downgrade(&expected));

        let mut writers = self.threads.filter(|thread| is_changing(thread, file));
        let deadline = Instant::now() + LONGEST_WAIT_FOR_WRITERS;
        let pending = (!writers.is_empty()).then(|| {
            Pending::until(move || {
                writers.retain(|thread| is_changing(thread, file));
                writers.is_empty() || Instant::now() >= deadline
            })
        });
        (expected, pending)
    }

    /// The mapping that a write to this file has to wait for, if there is one.
    pub fn pending_mapping(&self, file: FileId) -> Option<Pending> {
        let is_for_file = |it: &&Weak<Expected>| it.upgrade().is_some_and(|it| it.file == file);
        let expected = self.expected.borrow().iter().find(is_for_file)?.clone();
        Some(Pending::until(move || expected.strong_count() == 0))
    }

    /// Copies the file that `link` leads to into the trace, and watches it from now on.
    pub fn add_file(&self, link: &Path, name: Option<&Path>) -> io::Result<Rc<Object>> {
        let file = File::open(link)?;
        let status = file.metadata()?;
        let name = name.map_or_else(|| fs::read_link(link), |name| Ok(name.to_owned()))?;
        let (id, identity, size) = (self.next_id(), FileId::of(&status), status.size());
        if self.file(identity).is_none() {
            self.slots.commons().watched.insert(identity.device, identity.inode);
            self.slots.invalidate_descriptors();
        }
        let copy = self.journal.store(id, file, size);
        let path = Bytes(name.as_os_str().as_bytes());
        self.journal.append(&Event::Object { id, size, stored: true, path });
        let object = self.add(id, Stamp::of(&status), Some((name, identity)), Some(copy));
        self.files.set(identity, object.clone());
        Ok(object)
    }

    /// An object that starts as zeros.
    pub fn add_memory(&self, size: u64, name: &str) -> Rc<Object> {
        let id = self.next_id();
        self.journal.append(&Event::Object {
            id,
            size,
            stored: false,
            path: Bytes(name.as_bytes()),
        });
        self.add(id, Stamp { size, ..Stamp::default() }, None, None)
    }

    pub fn add_segment(&self, id: SegmentId, size: u64) -> Rc<Object> {
        let object = self.add_memory(size, "");
        self.segments.set(id, object.clone());
        object
    }

    /// Stops watching a file. If it is mapped again, it is copied again.
    pub fn forget_file(&self, file: FileId) {
        if self.files.remove(file).is_some() {
            self.slots.commons().watched.remove(file.device, file.inode);
        }
    }

    /// Lets replay free what nothing maps. Every group's log must have been drained.
    pub fn retire_unused(&self) {
        // One reference is in `all`, and one in `files`.
        let is_idle = |it: &Rc<Object>| Rc::strong_count(it) == 2 && it.pending_copy().is_none();
        let mut idle =
            self.files.select(|file, object| is_idle(object).then_some((object.id, file)));
        idle.sort_by_key(|(id, _)| *id);
        // The oldest are the libraries that every process maps.
        idle.into_iter().skip(MAX_IDLE_FILES).for_each(|(_, file)| self.forget_file(file));
        for object in self.all.borrow_mut().extract_if(.., |object| Rc::strong_count(object) == 1) {
            self.journal.append(&Event::ObjectRetire(object.id));
        }
    }

    fn next_id(&self) -> ObjectId {
        self.last_id.update(|id| id + 1);
        ObjectId(self.last_id.get())
    }

    fn add(
        &self,
        id: ObjectId,
        stamp: Stamp,
        origin: Option<(PathBuf, FileId)>,
        copy: Option<Ticket>,
    ) -> Rc<Object> {
        let (mutable, writes, hazards) = Default::default();
        let object =
            Rc::new(Object { id, origin, stamp: stamp.into(), copy, mutable, writes, hazards });
        self.all.borrow_mut().push(object.clone());
        object
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.slots.commons().watched.remove(self.file.device, self.file.inode);
    }
}

fn is_changing(thread: &Thread, file: FileId) -> bool {
    thread.call_in_kernel().is_some_and(|call| {
        let Handler::File(FileCall::Change { fd, .. }) = call.row.handler() else { return false };
        let status = fs::metadata(files::link(thread.task(), call.argument(fd) as u32));
        status.is_ok_and(|status| FileId::of(&status) == file)
    })
}
