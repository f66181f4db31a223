//! Processes outside the recording that change, or can change, what the program has mapped.
//!
//! Nothing says when they do, so their changes cannot be recorded. They can be found out: when the last
//! view of a file goes and the file may have changed, the trace gets digests of what it holds. Replay
//! compares them with what the recorded changes have made of it, and stops if they differ.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use trace_format::{Event, ObjectId, Span, ThreadId, digest_bytes};

use super::object::Object;
use super::objects::Objects;
use super::origin::Origin;
use super::other_mappers::OtherMappers;
use super::views::Views;
use crate::procfs::{Pagemap, maps};
use crate::record::files;
use crate::record::journal::{Journal, read_memory};
use crate::record::model::Thread;
use crate::record::pending::Pending;
use crate::record::table::Table;

/// Nobody misses less room than this for the moment that a copy takes.
const LEAST_BULK: u64 = 1 << 20;

pub struct Outsiders {
    journal: Rc<Journal>,
    objects: Rc<Objects>,
    views: Rc<Views>,
    other_mappers: OtherMappers,
    /// The files that a thread has let go of, and that are still being read.
    released: Table<ThreadId, Vec<Rc<Object>>>,
}

impl Outsiders {
    pub fn new(journal: Rc<Journal>, objects: Rc<Objects>, views: Rc<Views>) -> Self {
        let (other_mappers, released) = Default::default();
        Self { journal, objects, views, other_mappers, released }
    }

    /// For a range that the thread is about to lose. `has_turn` says that it holds the baton, and
    /// that the trace has all that its address space has stored.
    pub fn check(&self, thread: &Thread, range: Span, has_turn: bool) -> io::Result<()> {
        let space = thread.space();
        let mut leaving = self.views.overlapping(&space, range);
        leaving.retain(|view| range.intersection(view.range) == Some(view.range));
        leaving.sort_by_key(|view| view.object.id);
        for views in leaving.chunk_by(|a, b| a.object.id == b.object.id) {
            let object = &views[0].object;
            if object.users().views_in(space.id) != views.len() {
                continue;
            }
            let is_last = (has_turn || !object.is_mutable()) && object.users().is_only(space.id);
            let Some(origin) = &object.origin else {
                if is_last && object.segment.is_some() {
                    self.check_segment(thread, object)?;
                }
                continue;
            };
            // Once the program has gone on, anyone may rightly change the file, or delete it and count
            // on its room.
            let mut must_wait = !origin.is_settled()
                || (object.size() >= LEAST_BULK && object.known_hazards().is_none());
            if is_last
                && let Some(status) = origin.status()
                && (object.is_mutable() || !origin.is_surely_unchanged(&status))
                && self.objects.file(&status).is_some_and(|it| it.id == object.id)
            {
                if !object.is_mutable() && origin.looks_changed(&status) {
                    self.warn_of_change(&origin.path);
                }
                self.check_file(thread, object)?;
                // Whoever closes a deleted file last has to wait while its blocks are freed.
                origin.let_go();
                must_wait = true;
            }
            if must_wait && object.pending_copy().is_some() {
                self.released.row(thread.id).push(object.clone());
            }
        }
        Ok(())
    }

    /// The next read that a thread has to wait for since it let go of a file, and whether stores could
    /// still reach that file, as when the call has failed.
    pub fn take_pending(&self, thread: &Thread) -> Option<(Pending, bool)> {
        let mut released = self.released.get(thread.id)?;
        let can_change = |it: &Rc<Object>| it.is_mutable() && it.users().spaces().next().is_some();
        let is_exposed = released.iter().any(can_change);
        Some((std::iter::from_fn(|| released.pop()).find_map(|it| it.pending_copy())?, is_exposed))
    }

    pub fn forget(&self, thread: &Thread) {
        self.released.remove(thread.id);
    }

    /// Logs digests of all of an object's file that views have shown.
    pub fn check_file(&self, thread: &Thread, object: &Object) -> io::Result<()> {
        let Some(file) = object.origin.as_ref().and_then(Origin::open) else { return Ok(()) };
        let (id, shown, size) = (object.id, object.shown(), file.metadata()?.len());
        let length = shown.iter().map(|part| part.end.min(size).saturating_sub(part.start)).sum();
        let read = self.journal.start_read(thread, length, move |emit| {
            files::read_data(&file, &shown, &mut |offset, bytes| emit(&check(id, offset, bytes)))
        })?;
        read.into_iter().for_each(|ticket| object.note_read(ticket));
        Ok(())
    }

    /// A System V segment has no file, so this reads the pages of it that the thread has touched.
    fn check_segment(&self, thread: &Thread, object: &Rc<Object>) -> io::Result<()> {
        let (task, id) = (thread.task(), object.id);
        let (pagemap, mappings) = (Pagemap::open(task)?, maps::read(task)?);
        for view in self.views.reaching_past(&thread.space(), object, 0) {
            let mut touched = Vec::new();
            for mapping in
                mappings.iter().filter(|it| it.shared && view.range.contains(it.range.start))
            {
                pagemap.resident(mapping, &mut touched)?;
            }
            let (start, offset) = (view.range.start, view.offset);
            self.journal.log_read(
                thread,
                touched.iter().map(|it| it.length).sum(),
                move |emit| {
                    touched.into_iter().try_for_each(|span| {
                        read_memory(task, span, |at, bytes| {
                            emit(&check(id, offset + (at - start), bytes.0))
                        })
                    })
                },
            )?;
        }
        Ok(())
    }

    pub fn warn_of_change(&self, path: &Path) {
        self.journal.warn(format!(
            "{path:?} was changed from outside the recording while it was mapped, so replay may diverge"
        ));
    }

    pub fn warn_of_other_mappers(&self, object: &Object) {
        // A file with no name, such as a `memfd`, is common and rarely leaves the recording.
        if let Some(Origin { path, file, .. }) = &object.origin
            && path.metadata().is_ok_and(|status| status.ino() == file.inode)
        {
            self.other_mappers.look_for(file.inode, path.clone());
        }
    }
}

fn check(id: ObjectId, offset: u64, bytes: &[u8]) -> Event<'static> {
    Event::ObjectCheck { id, offset, length: bytes.len() as u32, digest: digest_bytes(bytes) }
}
