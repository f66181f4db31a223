//! Which objects each address space maps, and so who uses an object.

use std::io;
use std::rc::{Rc, Weak};

use rrpage::record::VIEW_STARTS;
use trace_format::{Addr, Span, ThreadId};

use super::objects::Object;
use crate::procfs::maps;
use crate::record::arena::Slots;
use crate::record::failure::refusable;
use crate::record::journal::Journal;
use crate::record::model::{Group, Space, SpaceId, Thread, Threads};
use crate::record::table::Table;
use crate::tracee::is_gone;

/// A space's views are pruned whenever their number reaches a multiple of this.
const VIEWS_PER_PRUNING: usize = 512;

/// A mapping of an object.
#[derive(Clone)]
pub struct View {
    pub range: Span,
    pub object: Rc<Object>,
    pub offset: u64,
    pub writes_through: bool,
    /// Private, executable and not writable, and so safe to patch.
    pub is_code: bool,
    pub(super) watch: Option<Rc<Watch>>,
}

/// While this exists, a call that unmaps from this address on takes the slow path.
pub(super) struct Watch(Addr, Rc<Slots>);

impl Drop for Watch {
    fn drop(&mut self) {
        self.1.commons().watched.remove(VIEW_STARTS, self.0.0);
    }
}

impl View {
    /// The same view, cut down or extended to `range`, which does not start below it.
    pub(super) fn over(&self, range: Span) -> Self {
        Self { range, offset: self.offset + (range.start - self.range.start), ..self.clone() }
    }
}

/// A call that is using an object through a descriptor: changing it, or about to map it.
pub struct Change {
    pub object: Rc<Object>,
    is_write: bool,
}

pub struct Views {
    slots: Rc<Slots>,
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    spaces: Table<SpaceId, Vec<View>>,
    /// The object that a thread's call changes through a descriptor, while that call lasts.
    changing: Table<ThreadId, Weak<Change>>,
}

impl Views {
    pub fn new(slots: Rc<Slots>, threads: Rc<Threads>, journal: Rc<Journal>) -> Self {
        Self { slots, threads, journal, spaces: Table::default(), changing: Table::default() }
    }

    pub fn at(&self, space: &Space, address: Addr) -> Option<View> {
        self.spaces.row(space.id).iter().find(|view| view.range.contains(address)).cloned()
    }

    pub fn all(&self, space: &Space) -> Vec<View> {
        self.spaces.row(space.id).clone()
    }

    pub fn select(&self, space: &Space, wanted: impl Fn(&View) -> bool) -> Vec<View> {
        self.spaces.row(space.id).iter().filter(|view| wanted(view)).cloned().collect()
    }

    /// For code that the program may now write to, and so is no longer safe to patch.
    pub fn note_writable(&self, space: &Space, range: Span) {
        let mut views = self.spaces.row(space.id);
        views
            .iter_mut()
            .filter(|view| view.range.overlaps(range))
            .for_each(|view| view.is_code = false);
    }

    /// For a range that has no view.
    pub(super) fn add(&self, thread: &Thread, view: View) -> io::Result<()> {
        let count = self.spaces.row(thread.space().id).len();
        if count != 0 && count.is_multiple_of(VIEWS_PER_PRUNING) {
            self.prune(thread)?;
        }
        view.object.note_shown(view.offset..view.offset.saturating_add(view.range.length));
        // A library's segments adjoin, and go together.
        let mut views = self.spaces.row(thread.space().id);
        let mut is_first = true;
        for other in views.iter_mut().filter(|other| Rc::ptr_eq(&other.object, &view.object)) {
            is_first &= other.range.end() != view.range.start;
            other.watch.take_if(|_| other.range.start == view.range.end());
        }
        views.push(View { watch: is_first.then(|| self.watch(view.range.start)), ..view });
        Ok(())
    }

    pub(super) fn remove(&self, space: &Space, range: Span) {
        let mut views = self.spaces.row(space.id);
        let covered: Vec<_> = views.extract_if(.., |view| view.range.overlaps(range)).collect();
        for view in covered {
            let rest = [
                Span::between(view.range.start, range.start),
                Span::between(range.end(), view.range.end()),
            ];
            let rest = rest.into_iter().filter(|range| range.length != 0);
            views.extend(rest.map(|part| {
                let watch = if part.start == view.range.start {
                    view.watch.clone()
                } else {
                    Some(self.watch(part.start))
                };
                View { watch, ..view.over(part) }
            }));
        }
    }

    fn watch(&self, start: Addr) -> Rc<Watch> {
        self.slots.commons().watched.insert(VIEW_STARTS, start.0);
        Rc::new(Watch(start, self.slots.clone()))
    }

    /// Counts the thread among the object's users for as long as the result is kept.
    pub fn note_change(&self, thread: &Thread, object: Rc<Object>) -> Rc<Change> {
        self.note(thread, Change { object, is_write: true })
    }

    /// The same, for a thread that is about to map it.
    pub fn note_mapping(&self, thread: &Thread, object: Rc<Object>) -> Rc<Change> {
        self.note(thread, Change { object, is_write: false })
    }

    fn note(&self, thread: &Thread, change: Change) -> Rc<Change> {
        let change = Rc::new(change);
        self.changing.set(thread.id, Rc::downgrade(&change));
        change
    }

    /// Whether its file may be ahead of it, by a write that has yet to be logged.
    pub fn is_being_written(&self, object: &Rc<Object>) -> bool {
        let changes = self.changing.select(|_, change| change.upgrade());
        changes.iter().any(|it| it.is_write && Rc::ptr_eq(&it.object, object))
    }

    /// Whether the thread's address space does map the object, and no other uses it.
    pub(super) fn is_last_user(&self, thread: &Thread, object: &Rc<Object>) -> io::Result<bool> {
        let is_mapped =
            || self.spaces.row(thread.space().id).iter().any(|it| Rc::ptr_eq(&it.object, object));
        Ok(self.find_user(object, |other| !other.shares_space_with(thread))?.is_none()
            && self.still(thread, is_mapped)?)
    }

    /// Whether it had a view of a mutable object when last looked at.
    pub fn may_share_memory(&self, space: &Space) -> bool {
        self.spaces.row(space.id).iter().any(|view| view.object.is_mutable())
    }

    pub fn shares_memory(&self, thread: &Thread) -> io::Result<bool> {
        self.still(thread, || self.may_share_memory(&thread.space()))
    }

    pub fn is_in_use(&self, object: &Rc<Object>) -> io::Result<bool> {
        Ok(self.find_user(object, |_| true)?.is_some())
    }

    /// Another group that uses the object, with which the thread's has to merge. There may be more.
    pub fn other_group_using(
        &self,
        thread: &Thread,
        object: &Rc<Object>,
    ) -> io::Result<Option<Rc<Group>>> {
        let own = thread.group();
        Ok(self.find_user(object, |other| !other.is_in(&own))?.map(|user| user.group()))
    }

    pub(super) fn inherit(&self, parent: &Space, child: &Space) {
        self.spaces.copy(parent.id, child.id);
    }

    pub(super) fn forget(&self, thread: &Thread) {
        self.changing.remove(thread.id);
    }

    pub(super) fn forget_space(&self, space: &Space) {
        self.spaces.remove(space.id);
    }

    fn find_user(
        &self,
        object: &Rc<Object>,
        wanted: impl Fn(&Thread) -> bool,
    ) -> io::Result<Option<Rc<Thread>>> {
        let may_use = |thread: &Thread| {
            let changed = self.changing.get(thread.id).and_then(|change| change.upgrade());
            changed.is_some_and(|changed| Rc::ptr_eq(&changed.object, object))
                || self
                    .spaces
                    .row(thread.space().id)
                    .iter()
                    .any(|view| Rc::ptr_eq(&view.object, object))
        };
        let mut user = None;
        for thread in self.threads.filter(wanted) {
            if self.still(&thread, || may_use(&thread))? {
                user = Some(thread);
                break;
            }
        }
        // Whoever has unmapped it must get past that point in the trace before it changes.
        self.journal.drain_all();
        Ok(user)
    }

    /// Whether something holds of the thread's views, also once the stale ones are gone.
    fn still(&self, thread: &Thread, holds: impl Fn() -> bool) -> io::Result<bool> {
        Ok(holds() && self.prune(thread).map(|()| holds())?)
    }

    /// Drops the views that the fast path has unmapped.
    fn prune(&self, thread: &Thread) -> io::Result<()> {
        // A task that is dying has no mappings to show, which says nothing about its siblings'.
        let mappings = match refusable(maps::read(thread.task())) {
            Ok(Ok(mappings)) if !mappings.is_empty() => mappings,
            Err(error) if !is_gone(&error) => return Err(error),
            _ => return Ok(()),
        };
        self.spaces.row(thread.space().id).retain(|view| {
            let first = mappings.partition_point(|mapping| mapping.range.end() <= view.range.start);
            let mut there =
                mappings[first..].iter().take_while(|mapping| mapping.range.overlaps(view.range));
            there.any(|mapping| mapping.inode != 0 || mapping.shared)
        });
        Ok(())
    }
}
