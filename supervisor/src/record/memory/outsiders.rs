//! Warns of processes outside the recording that change, or can change, what the program has mapped.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use linux_raw_sys::general::PROT_WRITE;

use super::objects::Object;
use crate::faults;
use crate::procfs::{self, ProcDir, maps};
use crate::record::files::FileId;
use crate::record::journal::Journal;
use crate::record::model::Threads;
use crate::record::table::Table;

pub struct Outsiders {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    /// The files that have been looked for in other processes.
    searched: Table<FileId, ()>,
}

impl Outsiders {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>) -> Self {
        Self { threads, journal, searched: Table::default() }
    }

    /// Looks at those of the objects that are files which the recording does not change.
    pub fn warn_of_changed_files(&self, objects: impl Iterator<Item = Rc<Object>>) {
        let mut objects: Vec<_> = objects.filter(|object| !object.is_mutable()).collect();
        objects.dedup_by_key(|object| object.id);
        for object in objects {
            if let Some((path, file)) = &object.origin
                && fs::metadata(path)
                    .is_ok_and(|now| FileId::of(&now) == *file && !object.matches(&now))
            {
                self.warn_of_change(path);
            }
        }
    }

    pub fn warn_of_change(&self, path: &Path) {
        self.journal.warn(format!(
            "{path:?} was changed from outside the recording while it was mapped, so replay may diverge"
        ));
    }

    /// Stores through a mapping leave no sign, so the mapping itself has to be looked for.
    pub fn warn_of_other_mappers(&self, object: &Object) {
        let Some((path, file)) = &object.origin else { return };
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
