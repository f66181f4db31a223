//! The registry of everything that is mapped, and of files that have been lately.
//!
//! A file that nothing uses is *idle*. It stays known for a while, so that the next process need not
//! copy it. Replay holds every known object in memory, so the idle ones are bounded in number and size.

use std::cell::{Cell, RefCell};
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use rrpage::record::Phase;
use rustc_hash::FxHashSet;
use rustix::fs::{MemfdFlags, memfd_create};
use trace_format::syscalls::{FileCall, FileChange, Handler};
use trace_format::{Bytes, Event, ObjectId};

use super::object::{Dropped, Object, SegmentId};
use super::origin::Origin;
use crate::faults;
use crate::record::arena::Slots;
use crate::record::call::last_fast_call;
use crate::record::files::{self, FileId};
use crate::record::journal::Journal;
use crate::record::model::{State, Thread, Threads};
use crate::record::pending::Pending;
use crate::record::table::Table;

const MOST_IDLE_FILES: usize = 512;
/// Code has more, since it is dearer to look through again, and likelier to be wanted.
const MOST_IDLE_DATA: u64 = 128 << 20;
const MOST_IDLE_CODE: u64 = 1 << 30;
/// The latest few files of each sort stay whatever their size.
const LEAST_IDLE_FILES: usize = 2;
/// The idle files are looked through before a mapping once this much has joined them. Each counts as
/// at least a part of it.
const BYTES_PER_SWEEP: u64 = 16 << 20;
const FILES_PER_SWEEP: u64 = 64;
/// A `splice` into a file may be waiting for input that only the mapper can let come.
const LONGEST_WAIT_FOR_SPLICE: Duration = Duration::from_secs(2);
/// Any other write ends by itself, unless the mapper is what serves the file system.
const LONGEST_WAIT_FOR_WRITE: Duration = Duration::from_secs(60);

pub struct Objects {
    slots: Rc<Slots>,
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    files: Table<FileId, Rc<Object>>,
    /// The files that have become idle, the latest last. One may be there twice, or in use again.
    idle: RefCell<Vec<Rc<Object>>>,
    /// How much has become idle since they were last looked through.
    unswept: Cell<u64>,
    dropped: Dropped,
    expected: RefCell<Vec<Weak<Expected>>>,
    /// The System V segments that are attached.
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
        let (files, idle, unswept, dropped, expected, segments, last_id) = Default::default();
        Self { slots, threads, journal, files, idle, unswept, dropped, expected, segments, last_id }
    }

    pub fn file(&self, status: &Metadata) -> Option<Rc<Object>> {
        let object = self.files.get(FileId::of(status))?;
        object.is_of(status).then(|| object.clone())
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

    /// Copies a part of a file into the trace, and watches the file from now on.
    pub(super) fn add_file(
        &self,
        file: File,
        name: PathBuf,
        part: &Range<u64>,
    ) -> io::Result<Rc<Object>> {
        let status = file.metadata()?;
        let (identity, size) = (FileId::of(&status), status.len());
        let part = part.start.min(size)..part.end.min(size);
        let object =
            Object::new(self.next_id(), size, Some(Origin::new(name.clone(), &status)), None);
        object.note_copied(part.clone());
        if files::next_data(&file, part.start).is_some_and(|data| data < part.end) {
            object.note_read(self.journal.store(object.id, file, size, part));
        } else {
            // There is nothing to read, and so nothing to wait for.
            let empty = memfd_create("empty", MemfdFlags::CLOEXEC)?.into();
            self.journal.store(object.id, empty, 0, 0..0);
        }
        let path = Bytes(name.as_os_str().as_bytes());
        self.journal.append(&Event::Object { id: object.id, size, stored: true, path });
        match self.files.set(identity, object.clone()) {
            Some(stale) => stale.reads().into_iter().for_each(|ticket| object.note_read(ticket)),
            None => {
                self.slots.commons().watched.insert(identity.device, identity.inode);
                if self.pending_mapping(identity).is_none() {
                    self.slots.invalidate_descriptors();
                }
            }
        }
        Ok(object)
    }

    /// An object that starts as zeros.
    pub fn add_memory(&self, size: u64, name: &str) -> Rc<Object> {
        self.add_zeros(size, name, None)
    }

    pub fn add_segment(&self, id: SegmentId, size: u64) -> Rc<Object> {
        let object = self.add_zeros(size, "", Some(id));
        self.segments.set(id, object.clone());
        object
    }

    /// Stops watching its file. If that is mapped again, it is copied again.
    pub fn forget_file(&self, object: &Object) {
        if let Some(Origin { file, .. }) = object.origin
            && self.files.get(file).is_some_and(|known| known.id == object.id)
        {
            self.files.remove(file);
            self.slots.commons().watched.remove(file.device, file.inode);
        }
    }

    /// For an object that has just lost a user.
    pub(super) fn note_if_idle(&self, object: &Rc<Object>) {
        if object.is_in_use() {
            return;
        }
        object.note_idle();
        object.segment.into_iter().for_each(|id| drop(self.segments.remove(id)));
        let weight = if self.can_serve_again(object) {
            object.stored_bytes().clamp(BYTES_PER_SWEEP / FILES_PER_SWEEP, BYTES_PER_SWEEP)
        } else if object.pending_copy().is_some() {
            BYTES_PER_SWEEP
        } else {
            return self.forget_file(object);
        };
        self.idle.borrow_mut().push(object.clone());
        self.unswept.update(|bytes| bytes + weight);
    }

    /// Lets replay free what nothing maps, and nothing is expected to.
    pub fn retire_unused(&self) {
        self.retire_after(1);
    }

    /// The same before a new mapping, as far as that is worth the time.
    pub fn make_room(&self) {
        self.retire_after(BYTES_PER_SWEEP);
    }

    /// Retires the idle files that a snapshot is to do without. Every log must have been drained.
    pub fn retire_idle(&self, is_unwanted: &dyn Fn(&Object) -> bool) {
        let must_go =
            |it: &mut Rc<Object>| !it.is_in_use() && it.pending_copy().is_none() && is_unwanted(it);
        self.idle.borrow_mut().extract_if(.., must_go).for_each(|it| self.forget_file(&it));
        self.retire_after(u64::MAX);
    }

    /// The files that can be mapped with no new copy, and that differ from the one that they have.
    pub fn changed_files(&self) -> Vec<Rc<Object>> {
        self.files.select(|_, object| object.differs_from_copy().then(|| object.clone()))
    }

    fn retire_after(&self, unswept: u64) {
        if self.unswept.get() >= unswept {
            self.unswept.set(0);
            self.sweep();
        }
        self.dropped
            .take()
            .into_iter()
            .for_each(|id| self.journal.append(&Event::ObjectRetire(id)));
    }

    fn sweep(&self) {
        // For data and for code: how many files are kept, and how many more bytes may be.
        let mut budgets = [(0, MOST_IDLE_DATA), (0, MOST_IDLE_CODE)];
        let (mut kept, mut seen) = (Vec::new(), FxHashSet::default());
        let idle = self.idle.take().into_iter().rev();
        for object in idle.filter(|it| !it.is_in_use() && seen.insert(it.id)) {
            let (count, room) = &mut budgets[usize::from(object.known_hazards().is_some())];
            if self.can_serve_again(&object)
                && kept.len() < MOST_IDLE_FILES
                && (*count < LEAST_IDLE_FILES || object.stored_bytes() <= *room)
            {
                (*count, *room) = (*count + 1, room.saturating_sub(object.stored_bytes()));
            } else if object.pending_copy().is_some() {
                self.unswept.set(1);
            } else {
                self.forget_file(&object);
                continue;
            }
            kept.push(object);
        }
        kept.reverse();
        self.idle.replace(kept);
    }

    fn can_serve_again(&self, object: &Object) -> bool {
        let is_known =
            |origin: &Origin| self.files.get(origin.file).is_some_and(|it| it.id == object.id);
        !object.is_mutable()
            && object.origin.as_ref().is_some_and(|it| it.shows_changes() && is_known(it))
    }

    fn next_id(&self) -> (ObjectId, Dropped) {
        self.last_id.update(|id| id + 1);
        (ObjectId(self.last_id.get()), self.dropped.clone())
    }

    fn add_zeros(&self, size: u64, name: &str, segment: Option<SegmentId>) -> Rc<Object> {
        let (object, path) =
            (Object::new(self.next_id(), size, None, segment), Bytes(name.as_bytes()));
        self.journal.append(&Event::Object { id: object.id, size, stored: false, path });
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
