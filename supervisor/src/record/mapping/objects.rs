//! The registry of everything that has been mapped.

use std::cell::{Cell, OnceCell};
use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rrpage::record::Arena;
use trace_format::{Bytes, Event, ObjectId};

use super::files::FileId;
use crate::cpu::Shown;
use crate::record::journal::Journal;
use crate::rewrite::{self, Hazards};
use crate::sys::arena::MappedFile;

/// How many files stay known while nothing maps them, so that the next process need not copy them.
const MAX_IDLE_FILES: usize = 512;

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
    mutable: Cell<bool>,
    /// How many writes have reached it by a descriptor.
    pub writes: Cell<u32>,
    hazards: OnceCell<Hazards>,
}

impl Object {
    /// Whether the recording changes it, so that all who map it must take turns.
    pub fn is_mutable(&self) -> bool {
        self.mutable.get()
    }

    pub fn make_mutable(&self, journal: &mut Journal) {
        if !self.mutable.replace(true) {
            journal.wait_for_copies();
        }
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

pub struct Objects {
    arena: &'static Arena,
    /// Every object that has not been retired.
    all: Vec<Rc<Object>>,
    files: HashMap<FileId, Rc<Object>>,
    /// System V segments, which outlive their mappings.
    pub segments: HashMap<u32, Rc<Object>>,
    /// The files that have been looked for in other processes.
    pub searched: HashSet<FileId>,
    pub vdso: Option<(Rc<Object>, Vec<u8>)>,
    last_id: u32,
}

impl Objects {
    pub fn new(arena: &'static Arena) -> Self {
        Self {
            arena,
            all: Vec::new(),
            files: HashMap::new(),
            segments: HashMap::new(),
            searched: HashSet::new(),
            vdso: None,
            last_id: 0,
        }
    }

    pub fn file(&self, file: FileId) -> Option<Rc<Object>> {
        self.files.get(&file).cloned()
    }

    /// Copies the file that `link` leads to into the trace, and watches it from now on.
    pub fn add_file(
        &mut self,
        journal: &mut Journal,
        link: &Path,
        name: Option<&Path>,
    ) -> io::Result<Rc<Object>> {
        let file = File::open(link)?;
        let status = file.metadata()?;
        let name = name.map_or_else(|| fs::read_link(link), |name| Ok(name.to_owned()))?;
        let identity = FileId::of(&status);
        let object = self.add(Stamp::of(&status), Some((name.clone(), identity)));
        if self.files.insert(identity, object.clone()).is_none() {
            self.arena.watched.insert(identity.device, identity.inode);
        }
        let (id, size, path) = (object.id, status.size(), Bytes(name.as_os_str().as_bytes()));
        journal.store(id, file, size);
        journal.append(&Event::Object { id, size, stored: true, path });
        Ok(object)
    }

    /// An object that starts as zeros.
    pub fn add_memory(&mut self, journal: &mut Journal, size: u64, name: &str) -> Rc<Object> {
        let object = self.add(Stamp { size, ..Stamp::default() }, None);
        journal.append(&Event::Object {
            id: object.id,
            size,
            stored: false,
            path: Bytes(name.as_bytes()),
        });
        object
    }

    fn add(&mut self, stamp: Stamp, origin: Option<(PathBuf, FileId)>) -> Rc<Object> {
        self.last_id += 1;
        let object = Rc::new(Object {
            id: ObjectId(self.last_id),
            origin,
            stamp: Cell::new(stamp),
            mutable: Cell::new(false),
            writes: Cell::new(0),
            hazards: OnceCell::new(),
        });
        self.all.push(object.clone());
        object
    }

    /// Stops watching a file. If it is mapped again, it is copied again.
    pub fn forget_file(&mut self, file: FileId) {
        if self.files.remove(&file).is_some() {
            self.arena.watched.remove(file.device, file.inode);
        }
    }

    /// Lets replay free what nothing maps. Every group's log must have been drained.
    pub fn retire_unused(&mut self, journal: &mut Journal) {
        // One reference is in `all`, and one in `files`.
        let idle = self.files.iter().filter(|(_, object)| Rc::strong_count(object) == 2);
        let mut idle: Vec<_> = idle.map(|(file, object)| (object.id, *file)).collect();
        idle.sort_by_key(|(id, _)| *id);
        // The oldest are the libraries that every process maps.
        idle.into_iter().skip(MAX_IDLE_FILES).for_each(|(_, file)| self.forget_file(file));
        for object in self.all.extract_if(.., |object| Rc::strong_count(object) == 1) {
            journal.append(&Event::ObjectRetire(object.id));
        }
    }
}
