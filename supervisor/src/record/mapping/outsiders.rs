//! Warns of processes outside the recording that change, or can change, what the program has mapped.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use linux_raw_sys::general::PROT_WRITE;

use super::files::FileId;
use super::objects::Object;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::tracee::{Task, maps};

impl Recorder {
    /// Looks at the files that the thread has mapped and that the recording does not change.
    pub fn warn_of_changed_files(&mut self, thread: &Thread) {
        let layout = thread.space.layout.borrow();
        let mut objects: Vec<_> = layout.views.iter().map(|view| &*view.object).collect();
        objects.dedup_by_key(|object| object.id);
        for object in objects.into_iter().filter(|object| !object.is_mutable()) {
            if let Some((path, file)) = &object.origin
                && fs::metadata(path)
                    .is_ok_and(|now| FileId::of(&now) == *file && !object.matches(&now))
            {
                self.warn_of_change(path);
            }
        }
    }

    pub fn warn_of_change(&mut self, path: &Path) {
        self.journal.warn(format!(
            "{path:?} was changed from outside the recording while it was mapped, so replay may diverge"
        ));
    }

    /// Stores through a mapping leave no sign, so the mapping itself has to be looked for.
    pub fn warn_of_other_mappers(&mut self, thread: &Thread, object: &Object) {
        let Some((path, file)) = &object.origin else { return };
        // A file with no name, such as a `memfd`, is common and rarely leaves the recording.
        if !fs::metadata(path).is_ok_and(|status| status.ino() == file.inode)
            || !self.objects.searched.insert(*file)
        {
            return;
        }
        let is_recorded = |pid| {
            thread.process.pid == pid || self.threads.values().any(|other| other.process.pid == pid)
        };
        let writes = |mapping: &maps::Mapping| {
            mapping.shared
                && mapping.protection & PROT_WRITE != 0
                && mapping.inode == file.inode
                && mapping.name == *path
        };
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let outsider =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(|pid| {
                !is_recorded(*pid) && maps::read(Task(*pid)).is_ok_and(|all| all.iter().any(writes))
            });
        if let Some(pid) = outsider {
            self.journal.warn(format!(
                "process {pid}, which is outside the recording, has {path:?} mapped too; replay will \
                 diverge if it writes there, so record both from one parent"
            ));
        }
    }
}
