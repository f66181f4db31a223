//! The registry of everything that has been mapped.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use rrpage::record::Phase;
use trace_format::syscalls::{FileCall, FileChange, Handler};
use trace_format::{Bytes, Event, ObjectId};

use super::origin::Origin;
use crate::cpu::Shown;
use crate::faults;
use crate::record::arena::Slots;
use crate::record::call::last_fast_call;
use crate::record::files::{self, FileId};
use crate::record::journal::{self, Journal};
use crate::record::model::{State, Thread, Threads};
use crate::record::pending::Pending;
use crate::record::table::Table;
use crate::rewrite::{self, Hazards};
use crate::sys::arena::MappedFile;
use crate::trace::Ticket;

/// How many files stay known while nothing maps them, so that the next process need not copy them.
const MAX_IDLE_FILES: usize = 512;
/// Nobody misses less room than this for the moment that a copy takes.
const LEAST_BULK: u64 = 1 << 20;
/// A `splice` into a file may be waiting for input that only the mapper can let come.
const LONGEST_WAIT_FOR_SPLICE: Duration = Duration::from_secs(2);
/// Any other write ends by itself, unless the mapper is what serves the file system.
const LONGEST_WAIT_FOR_WRITE: Duration = Duration::from_secs(60);

pub struct Object {
    pub id: ObjectId,
    pub(super) origin: Option<Origin>,
    size: Cell<u64>,
    /// The writer's last job that reads it, at first the copying of its contents into the trace.
    copy: RefCell<Option<Ticket>>,
    /// From the first to the last offset that any view has shown.
    shown: RefCell<Option<Range<u64>>>,
    mutable: Cell<bool>,
    /// How many writes have reached it by a descriptor.
    writes: Cell<u32>,
    hazards: OnceCell<Hazards>,
    hand_written: Table<u64, Option<bool>>,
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
        let copy = self.copy.borrow().clone().and_then(journal::pending)?;
        Some(copy.for_own_work("copying a mapped file"))
    }

    /// Returns how many writes there were before this one.
    pub fn count_write(&self) -> u32 {
        self.writes.replace(self.writes.get().wrapping_add(1))
    }

    pub fn size(&self) -> u64 {
        self.size.get()
    }

    /// Whether it is large, and neither a program nor a library.
    pub(super) fn is_bulk_data(&self) -> bool {
        self.size() >= LEAST_BULK && self.hazards.get().is_none()
    }

    /// Whether `status` is that of its file.
    pub fn is_of(&self, status: &Metadata) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.is(status))
    }

    /// After a change that has been logged.
    pub fn restamp(&self, status: &Metadata) {
        self.size.set(status.size());
        self.origin.iter().for_each(|origin| origin.restamp(status));
    }

    pub(super) fn note_read(&self, ticket: Ticket) {
        self.copy.replace(Some(ticket));
    }

    pub(super) fn shown(&self) -> Option<Range<u64>> {
        self.shown.borrow().clone()
    }

    pub(super) fn note_shown(&self, part: Range<u64>) {
        let old = self.shown().unwrap_or(part.clone());
        self.shown.replace(Some(old.start.min(part.start)..old.end.max(part.end)));
    }

    pub(super) fn known_hazards(&self) -> Option<&Hazards> {
        self.hazards.get()
    }

    /// See [`rewrite::is_hand_written`].
    pub fn is_hand_written(&self, offset: u64) -> bool {
        let look = || {
            let file = self.origin.as_ref()?.open()?;
            let contents = MappedFile::new(&file, file.metadata().ok()?.size() as usize).ok()?;
            Some(rewrite::is_hand_written(&contents, offset))
        };
        *self.hand_written.row(offset).get_or_insert_with(|| faults::uncounted(look) == Some(true))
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

    pub(super) fn slots(&self) -> Rc<Slots> {
        self.slots.clone()
    }

    pub fn file(&self, status: &Metadata) -> Option<Rc<Object>> {
        let object = self.files.get(FileId::of(status))?;
        object.is_of(status).then(|| object.clone())
    }

    pub(super) fn is_segment(&self, object: &Rc<Object>) -> bool {
        !self.segments.select(|_, known| Rc::ptr_eq(known, object).then_some(())).is_empty()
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

        let mut writers = self.threads.filter(|thread| patience_with(thread, file).is_some());
        let began = Instant::now();
        let pending = (!writers.is_empty()).then(|| {
            Pending::until(move || {
                writers.retain(|it| patience_with(it, file).is_some_and(|it| began.elapsed() < it));
                writers.is_empty()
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

    /// The copy that a write to this file has to wait for. On overlayfs the write may go to a new
    /// file, which the copy would then read in place of the old one.
    pub fn pending_copy(&self, file: FileId) -> Option<Pending> {
        self.files.get(file)?.pending_copy()
    }

    /// Copies the file that `link` leads to into the trace, and watches it from now on.
    pub fn add_file(&self, link: &Path, name: Option<&Path>) -> io::Result<Rc<Object>> {
        let file = File::open(link)?;
        let status = file.metadata()?;
        let name = name.map_or_else(|| fs::read_link(link), |name| Ok(name.to_owned()))?;
        let (id, identity, size) = (self.next_id(), FileId::of(&status), status.size());
        if self.files.get(identity).is_none() {
            self.slots.commons().watched.insert(identity.device, identity.inode);
            self.slots.invalidate_descriptors();
        }
        let copy = self.journal.store(id, file, size);
        let path = Bytes(name.as_os_str().as_bytes());
        self.journal.append(&Event::Object { id, size, stored: true, path });
        let object = self.add(id, size, Some(Origin::new(name, &status)), Some(copy));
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
        self.add(id, size, None, None)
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
        for (_, file) in &idle {
            self.files.get(*file).iter().flat_map(|it| &it.origin).for_each(Origin::let_go);
        }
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
        size: u64,
        origin: Option<Origin>,
        copy: Option<Ticket>,
    ) -> Rc<Object> {
        let (size, copy, (shown, mutable, writes, hazards, hand_written)) =
            (size.into(), copy.into(), Default::default());
        let object = Rc::new(Object {
            id,
            origin,
            size,
            copy,
            shown,
            mutable,
            writes,
            hazards,
            hand_written,
        });
        self.all.borrow_mut().push(object.clone());
        object
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.slots.commons().watched.remove(self.file.device, self.file.inode);
    }
}

/// How long to wait for a thread, if it is in a call that may change the file. The fast path counts
/// from before it has looked at whether the file is watched.
fn patience_with(thread: &Thread, file: FileId) -> Option<Duration> {
    let is_deciding = thread.state() == State::Running && thread.slot.phase() == Phase::Fresh;
    let call = if is_deciding { last_fast_call(&thread.slot) } else { thread.call_in_kernel()? };
    let (link, patience) = match call.row.handler() {
        Handler::File(FileCall::Change { fd, change }) => {
            let may_wait = matches!(change, FileChange::Copy { .. });
            let patience = if may_wait { LONGEST_WAIT_FOR_SPLICE } else { LONGEST_WAIT_FOR_WRITE };
            (files::link(thread.task(), call.argument(fd) as u32), patience)
        }
        Handler::File(FileCall::Resize { directory, path }) => {
            let link = faults::uncounted(|| call.link_to(thread.task(), directory, path));
            (link.ok()?, LONGEST_WAIT_FOR_WRITE)
        }
        _ => return None,
    };
    fs::metadata(link).is_ok_and(|status| FileId::of(&status) == file).then_some(patience)
}
