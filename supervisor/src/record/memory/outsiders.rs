//! Processes outside the recording that change, or can change, what the program has mapped.
//!
//! Nothing says when they do, so their changes cannot be recorded. They can be found out: when the last
//! view of a file goes and the file may have changed, the trace gets digests of what it holds. Replay
//! compares them with what the recorded changes have made of it, and stops if they differ.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::{fs, io};

use linux_raw_sys::general::PROT_WRITE;
use trace_format::{Event, ObjectId, Span, digest_bytes};

use super::objects::{Object, Objects};
use super::origin::Origin;
use super::views::Views;
use crate::faults;
use crate::procfs::{self, Pagemap, ProcDir, maps};
use crate::record::files::{self, FileId};
use crate::record::journal::{Journal, read_memory};
use crate::record::model::{Thread, Threads};
use crate::record::table::Table;

pub struct Outsiders {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    views: Rc<Views>,
    /// The files that have been looked for in other processes.
    searched: Table<FileId, ()>,
}

impl Outsiders {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>, views: Rc<Views>) -> Self {
        Self { threads, journal, views, searched: Table::default() }
    }

    /// For a range that the thread is about to lose. `has_turn` says that it holds the baton, and
    /// that the trace has all that its address space has stored.
    pub fn check(
        &self,
        thread: &Thread,
        objects: &Objects,
        range: Span,
        has_turn: bool,
    ) -> io::Result<()> {
        let (mut leaving, mut staying) = (BTreeMap::new(), BTreeSet::new());
        for view in self.views.all(&thread.space()) {
            if range.intersection(view.range) == Some(view.range) {
                leaving.insert(view.object.id, view.object);
            } else {
                staying.insert(view.object.id);
            }
        }
        for object in leaving.values().filter(|object| !staying.contains(&object.id)) {
            let may_check = has_turn || !object.is_mutable();
            let Some(origin) = &object.origin else {
                if may_check
                    && objects.is_segment(object)
                    && self.views.is_last_user(thread, object)?
                {
                    self.check_segment(thread, object)?;
                }
                continue;
            };
            // Once the program has gone on, anyone may rightly change the file, or delete it and count
            // on its room.
            if (!origin.is_settled() || object.is_bulk_data()) && object.pending_copy().is_some() {
                self.journal.hold(thread);
            }
            if let Some(status) = origin.status()
                && may_check
                && (object.is_mutable() || !origin.is_surely_unchanged(&status))
                && objects.file(&status).is_some_and(|it| it.id == object.id)
                && self.views.is_last_user(thread, object)?
            {
                if !object.is_mutable() && origin.looks_changed(&status) {
                    self.warn_of_change(&origin.path);
                }
                self.check_file(thread, object)?;
                origin.let_go();
            }
        }
        Ok(())
    }

    /// Logs digests of all of an object's file that views have shown.
    pub fn check_file(&self, thread: &Thread, object: &Object) -> io::Result<()> {
        let file = object.origin.as_ref().and_then(Origin::open);
        let (Some(file), Some(shown), id) = (file, object.shown(), object.id) else {
            return Ok(());
        };
        let length = shown.end.min(file.metadata()?.len()).saturating_sub(shown.start);
        self.journal.log_read(thread, length, move |emit| {
            files::data_within(&file, shown).into_iter().try_for_each(|part| {
                files::read_pieces(&file, part, |offset, bytes| emit(&check(id, offset, bytes)))
            })
        })?;
        self.journal.last_read(thread).into_iter().for_each(|ticket| object.note_read(ticket));
        Ok(())
    }

    /// A System V segment has no file, so this reads the pages of it that the thread has touched.
    fn check_segment(&self, thread: &Thread, object: &Rc<Object>) -> io::Result<()> {
        let (task, id) = (thread.task(), object.id);
        let (pagemap, mappings) = (Pagemap::open(task)?, maps::read(task)?);
        for view in self.views.select(&thread.space(), |view| view.object.id == id) {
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

    /// Stores through a mapping leave no sign, so the mapping itself has to be looked for.
    pub fn warn_of_other_mappers(&self, object: &Object) {
        let Some(Origin { path, file, .. }) = &object.origin else { return };
        // A file with no name, such as a `memfd`, is common and rarely leaves the recording.
        if !fs::metadata(path).is_ok_and(|status| status.ino() == file.inode)
            || self.searched.set(*file, ()).is_some()
        {
            return;
        }
        let writes = |mapping: &maps::Mapping| {
            mapping.shared
                && mapping.protection & PROT_WRITE != 0
                && mapping.inode == file.inode
                && mapping.name == *path
        };
        let is_outside_writer = |process: &ProcDir| {
            self.threads.find(|thread| thread.process.pid == process.0).is_none()
                && maps::read(*process).is_ok_and(|all| all.iter().any(writes))
        };
        if let Some(ProcDir(pid)) =
            faults::uncounted(|| procfs::processes().find(is_outside_writer))
        {
            self.journal.warn(format!(
"process {pid}, which is outside the recording, has {path:?} mapped too; replay will \
                 diverge if it writes there, so record both from one parent"
            ));
        }
    }
}

fn check(id: ObjectId, offset: u64, bytes: &[u8]) -> Event<'static> {
    Event::ObjectCheck { id, offset, length: bytes.len() as u32, digest: digest_bytes(bytes) }
}
