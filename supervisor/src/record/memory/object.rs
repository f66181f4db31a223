//! One mapped file or piece of shared memory, and how much of it the trace has.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use trace_format::{Addr, ObjectId};

use super::origin::Origin;
use super::ranges::Ranges;
use super::users::Users;
use crate::cpu::Shown;
use crate::faults;
use crate::procfs::Namespace;
use crate::record::files::FileId;
use crate::record::pending::Pending;
use crate::record::table::Table;
use crate::rewrite::{self, Hazards};
use crate::sys::arena::MappedFile;
use crate::trace::Ticket;

/// An IPC namespace, and the id that a System V segment has there.
pub type SegmentId = (Option<Namespace>, u32);
/// Takes the id of each object that is dropped.
pub type Dropped = Rc<RefCell<Vec<ObjectId>>>;

pub struct Object {
    pub id: ObjectId,
    pub(super) origin: Option<Origin>,
    pub(super) segment: Option<SegmentId>,
    dropped: Dropped,
    state: State,
}

#[derive(Default)]
struct State {
    size: Cell<u64>,
    /// What the file held that the trace lacks, since nothing has mapped it yet.
    missing: RefCell<Ranges>,
    /// How much of the file the trace does have.
    stored: Cell<u64>,
    /// Whether any of that has come after its copy, in events.
    has_later_parts: Cell<bool>,
    /// The jobs that read the file, at first the copying of its contents into the trace.
    reads: RefCell<Vec<Ticket>>,
    /// What views have shown since it was last idle.
    shown: RefCell<Ranges>,
    was_mapped: Cell<bool>,
    was_shared: Cell<bool>,
    mutable: Cell<bool>,
    users: RefCell<Users>,
    hazards: OnceCell<Hazards>,
    hand_written: Table<u64, Option<bool>>,
}

impl Object {
    /// The trace has nothing of a file yet.
    pub(super) fn new(
        (id, dropped): (ObjectId, Dropped),
        size: u64,
        origin: Option<Origin>,
        segment: Option<SegmentId>,
    ) -> Rc<Self> {
        let state = State { size: size.into(), ..State::default() };
        state.missing.borrow_mut().insert(0..if origin.is_some() { size } else { 0 });
        Rc::new(Self { id, origin, segment, dropped, state })
    }

    /// Whether the recording changes it, so that all who map it must take turns.
    pub fn is_mutable(&self) -> bool {
        self.state.mutable.get()
    }

    /// Returns whether it was so already.
    pub(super) fn set_mutable(&self) -> bool {
        self.state.mutable.replace(true)
    }

    /// For a view through which stores reach it. Returns whether it has had one before.
    pub(super) fn set_shared(&self) -> bool {
        self.state.was_shared.replace(true)
    }

    pub(super) fn users(&self) -> RefMut<'_, Users> {
        self.state.users.borrow_mut()
    }

    pub fn is_in_use(&self) -> bool {
        !self.users().is_empty()
    }

    /// It must not change while this is pending.
    pub fn pending_copy(&self) -> Option<Pending> {
        let reads = self.reads();
        (!reads.is_empty()).then(|| {
            Pending::until(move || reads.iter().all(Ticket::is_done))
                .for_own_work("copying a mapped file")
        })
    }

    pub(super) fn reads(&self) -> Vec<Ticket> {
        let mut reads = self.state.reads.borrow_mut();
        reads.retain(|ticket| !ticket.is_done());
        reads.clone()
    }

    pub fn note_read(&self, ticket: Ticket) {
        self.state.reads.borrow_mut().push(ticket);
    }

    pub fn size(&self) -> u64 {
        self.state.size.get()
    }

    /// Whether `status` is that of its file.
    pub fn is_of(&self, status: &Metadata) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.is(status))
    }

    /// After a change that has been logged.
    pub fn restamp(&self, status: &Metadata) {
        self.state.size.set(status.size());
        self.origin.iter().for_each(|origin| origin.restamp(status));
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        self.state.stored.get()
    }

    pub(super) fn lacks(&self, part: &Range<u64>) -> bool {
        self.state.missing.borrow().overlaps(part)
    }

    /// Whether replay may have other contents for it than its copy's.
    pub fn differs_from_copy(&self) -> bool {
        self.is_mutable() || self.state.has_later_parts.get()
    }

    /// The pages that the trace gets anew before they are mapped.
    pub fn missing_pages(&self) -> Vec<Range<u64>> {
        let mut missing = self.state.missing.borrow_mut();
        let pages: Vec<_> = missing.iter().map(|it| it.start..Addr(it.end).page_up().0).collect();
        pages.last().into_iter().for_each(|last| missing.insert(last.clone()));
        pages
    }

    /// About how much of it a snapshot has to read, if one process has `touched` this much shared memory.
    pub fn most_data(&self, touched: u64) -> u64 {
        let on_disk = self.origin.as_ref().and_then(Origin::status).map(|it| it.blocks() * 512);
        on_disk.unwrap_or(self.size()).min(self.stored_bytes() + touched)
    }

    /// Its file, or else that file's identity. Memory that never was a file has neither.
    pub fn reopen(&self) -> Option<Result<File, FileId>> {
        let origin = self.origin.as_ref()?;
        Some(origin.status().and_then(|_| origin.open()).ok_or(origin.file))
    }

    /// Whether its file, which has this status, is as it was mapped, and will show any change by its times.
    pub fn is_steady(&self, status: &Metadata) -> bool {
        !self.is_mutable() && self.origin.as_ref().is_some_and(|it| it.is_surely_unchanged(status))
    }

    /// For the part of its file that its copy has.
    pub(super) fn note_copied(&self, part: Range<u64>) {
        self.take_missing(part);
        self.state.has_later_parts.set(false);
    }

    /// What the trace lacks of `part`, which the caller is to give it.
    pub(super) fn take_missing(&self, part: Range<u64>) -> Vec<Range<u64>> {
        let parts = self.state.missing.borrow_mut().remove(part);
        self.state.has_later_parts.update(|has| has || !parts.is_empty());
        parts.iter().for_each(|it| self.state.stored.update(|bytes| bytes + (it.end - it.start)));
        parts
    }

    pub(super) fn was_mapped(&self) -> bool {
        self.state.was_mapped.get()
    }

    pub(super) fn shown(&self) -> Vec<Range<u64>> {
        self.state.shown.borrow().iter().collect()
    }

    pub(super) fn note_shown(&self, part: Range<u64>) {
        self.state.was_mapped.set(true);
        self.state.shown.borrow_mut().insert(part);
    }

    pub(super) fn note_idle(&self) {
        self.state.shown.take();
        self.origin.iter().for_each(Origin::let_go);
    }

    /// They are known once it has been mapped as code.
    pub(super) fn known_hazards(&self) -> Option<&Hazards> {
        self.state.hazards.get()
    }

    /// See [`rewrite::is_hand_written`].
    pub fn is_hand_written(&self, offset: u64) -> bool {
        let look = || self.inspect(|file| Some(rewrite::is_hand_written(file, offset)));
        let mut known = self.state.hand_written.row(offset);
        *known.get_or_insert_with(|| look() == Some(true))
    }

    /// See [`rewrite::function_around`].
    pub fn function_around(&self, offset: u64) -> Option<(u64, u64)> {
        self.inspect(|file| rewrite::function_around(file, offset))
    }

    fn inspect<T>(&self, look: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        faults::uncounted(|| {
            let file = self.origin.as_ref()?.open()?;
            look(&MappedFile::new(&file, file.metadata().ok()?.size() as usize).ok()?)
        })
    }

    /// `link` leads to its file.
    pub fn hazards(&self, link: &Path, cpu: Shown) -> io::Result<&Hazards> {
        let hazards = &self.state.hazards;
        if hazards.get().is_none() && self.size() != 0 {
            let file = File::open(link)?;
            let contents = MappedFile::new(&file, file.metadata()?.size() as usize)?;
            let scan = || rewrite::scan(&contents, cpu, || contents.forget_pages());
            return Ok(hazards.get_or_init(scan));
        }
        Ok(hazards.get_or_init(Hazards::default))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.dropped.borrow_mut().push(self.id);
    }
}
