//! Which objects each address space maps, and so who uses an object.
//!
//! An address space may have tens of thousands of views, and an object thousands of users, so
//! nothing here looks through all of either for one call.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::{Rc, Weak};

use rrpage::record::SpanList;
use trace_format::{Addr, ObjectId, Span};

use super::object::Object;
use super::objects::Objects;
use super::ranges::Ranges;
use super::users::Caller;
use crate::record::model::{Group, Space, SpaceId, Thread};
use crate::record::table::Table;

/// A mapping of an object.
#[derive(Clone)]
pub struct View {
    pub range: Span,
    pub object: Rc<Object>,
    pub offset: u64,
    pub writes_through: bool,
    /// Private, executable and not writable, and so safe to patch.
    pub is_code: bool,
}

impl View {
    /// The same view, cut down or extended to `range`, which does not start below it.
    pub(super) fn over(&self, range: Span) -> Self {
        Self { range, offset: self.offset + (range.start - self.range.start), ..self.clone() }
    }

    /// The offsets that it shows.
    pub(super) fn part(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.range.length)
    }

    fn key(&self) -> (ObjectId, u64, Addr) {
        (self.object.id, self.part().end, self.range.start)
    }
}

/// A call that is using an object through a descriptor: changing it, or about to map it.
pub struct Change {
    pub object: Rc<Object>,
    caller: Option<Rc<Caller>>,
    objects: Rc<Objects>,
}

impl Drop for Change {
    fn drop(&mut self) {
        self.caller = None;
        self.objects.note_if_idle(&self.object);
    }
}

pub struct Views {
    objects: Rc<Objects>,
    spaces: Table<SpaceId, SpaceViews>,
}

#[derive(Clone, Default)]
struct SpaceViews {
    space: Weak<Space>,
    by_start: BTreeMap<Addr, View>,
    /// Each view's object, the offset at which it ends, and its start.
    by_object: BTreeSet<(ObjectId, u64, Addr)>,
    mutable_objects: usize,
    /// What the fast path must not unmap. It takes in gaps between views where they are too many.
    guarded: Ranges,
}

impl Views {
    pub fn new(objects: Rc<Objects>) -> Self {
        Self { objects, spaces: Table::default() }
    }

    pub fn at(&self, space: &Space, address: Addr) -> Option<View> {
        self.overlapping(space, Span { start: address, length: 1 }).pop()
    }

    pub fn all(&self, space: &Space) -> Vec<View> {
        self.spaces.row(space.id).by_start.values().cloned().collect()
    }

    /// Those whose objects [differ from their copies](Object::differs_from_copy).
    pub fn of_changed_objects(&self, space: &Space) -> Vec<View> {
        let views = self.spaces.row(space.id);
        views.by_start.values().filter(|it| it.object.differs_from_copy()).cloned().collect()
    }

    /// In order of address.
    pub fn overlapping(&self, space: &Space, range: Span) -> Vec<View> {
        self.spaces.row(space.id).overlapping(range)
    }

    /// The views of an object that end after `offset` in it.
    pub fn reaching_past(&self, space: &Space, object: &Object, offset: u64) -> Vec<View> {
        let views = self.spaces.row(space.id);
        let keys = views.by_object.range((object.id, offset.saturating_add(1), Addr::NULL)..);
        let keys = keys.take_while(|(id, ..)| *id == object.id);
        keys.filter_map(|(.., start)| views.by_start.get(start).cloned()).collect()
    }

    /// For code that the program may now write to, and so is no longer safe to patch.
    pub fn note_writable(&self, space: &Space, range: Span) {
        let mut views = self.spaces.row(space.id);
        for view in views.overlapping(range) {
            views.by_start.insert(view.range.start, View { is_code: false, ..view });
        }
    }

    /// For a range that has no view.
    pub(super) fn add(&self, space: &Rc<Space>, view: View) {
        let mut views = self.spaces.row(space.id);
        view.object.note_shown(view.part());
        views.space = Rc::downgrade(space);
        views.guarded.insert(view.range.start.0..view.range.end().0);
        views.insert(space.id, view);
        views.publish(space);
    }

    /// Lets the fast path replace what is left of a library's first view after its last segment, as
    /// the loader is about to with zeros. That view then stays listed, which does no harm.
    pub(super) fn release_tail(&self, space: &Space, library: &Object, segment: Span) {
        let mut views = self.spaces.row(space.id);
        let is_tail = |it: &&View| it.object.id == library.id && !it.writes_through;
        if let Some(tail) = views.by_start.get(&segment.end()).filter(is_tail).map(|it| it.range) {
            views.guarded.remove(tail.start.0..tail.end().0);
            views.publish(space);
        }
    }

    pub(super) fn remove(&self, space: &Space, range: Span) {
        let mut views = self.spaces.row(space.id);
        let covered = views.overlapping(range);
        for view in &covered {
            views.remove(space.id, view);
            let rest = [
                Span::between(view.range.start, range.start),
                Span::between(range.end(), view.range.end()),
            ];
            for part in rest.into_iter().filter(|range| range.length != 0) {
                views.insert(space.id, view.over(part));
            }
        }
        if !views.guarded.remove(range.start.0..range.end().0).is_empty() {
            views.publish(space);
        }
        covered.iter().for_each(|view| self.objects.note_if_idle(&view.object));
    }

    /// Counts the thread among the object's users for as long as the result is kept.
    pub fn note_change(&self, thread: &Rc<Thread>, object: Rc<Object>) -> Change {
        self.note(object, Caller { thread: thread.clone(), is_writer: true })
    }

    /// The same, for a thread that is about to map it.
    pub fn note_mapping(&self, thread: &Rc<Thread>, object: Rc<Object>) -> Change {
        self.note(object, Caller { thread: thread.clone(), is_writer: false })
    }

    fn note(&self, object: Rc<Object>, caller: Caller) -> Change {
        let caller = Rc::new(caller);
        object.users().add_caller(&caller);
        Change { object, caller: Some(caller), objects: self.objects.clone() }
    }

    /// From now on the recording changes it, so that all who map it must take turns.
    pub fn make_mutable(&self, object: &Object) {
        if !object.set_mutable() {
            object.users().spaces().for_each(|space| self.spaces.row(space).mutable_objects += 1);
        }
    }

    /// Whether it has a view of a mutable object.
    pub fn shares_memory(&self, space: &Space) -> bool {
        self.spaces.row(space.id).mutable_objects != 0
    }

    /// Another group that uses the object, with which the thread's has to merge. There may be more.
    pub fn other_group_using(&self, thread: &Thread, object: &Object) -> Option<Rc<Group>> {
        let group_of = |space| self.spaces.get(space)?.space.upgrade()?.group();
        object.users().other_group(&thread.group(), &group_of)
    }

    pub(super) fn inherit(&self, parent: &Space, child: &Rc<Space>) {
        self.spaces.copy(parent.id, child.id);
        let mut views = self.spaces.row(child.id);
        views.space = Rc::downgrade(child);
        views.by_start.values().for_each(|view| _ = view.object.users().add_view(child.id));
        views.publish(child);
    }

    pub(super) fn forget_space(&self, space: &Space) {
        for view in self.spaces.remove(space.id).unwrap_or_default().by_start.values() {
            view.object.users().remove_view(space.id);
            self.objects.note_if_idle(&view.object);
        }
    }
}

impl SpaceViews {
    fn overlapping(&self, range: Span) -> Vec<View> {
        let below = self.by_start.range(..range.end()).rev().map(|(_, view)| view);
        let mut found: Vec<_> = below.take_while(|it| it.range.overlaps(range)).cloned().collect();
        found.reverse();
        found
    }

    fn insert(&mut self, space: SpaceId, view: View) {
        let is_first = view.object.users().add_view(space);
        self.mutable_objects += usize::from(is_first && view.object.is_mutable());
        self.by_object.insert(view.key());
        self.by_start.insert(view.range.start, view);
    }

    fn remove(&mut self, space: SpaceId, view: &View) {
        let was_last = view.object.users().remove_view(space);
        self.mutable_objects -= usize::from(was_last && view.object.is_mutable());
        self.by_object.remove(&view.key());
        self.by_start.remove(&view.range.start);
    }

    fn publish(&mut self, space: &Space) {
        self.guarded.coarsen(SpanList::CAPACITY);
        let spans = self.guarded.iter().map(|it| Span::between(Addr(it.start), Addr(it.end)));
        space.slot.views.set(&spans.collect::<Vec<_>>());
    }
}
