//! The objects of a replay, each a `memfd` that tasks map.
//!
//! A `fork` does not copy shared memory, so a checkpoint has to copy the objects itself. Most never
//! change, and those are not copied: restoring one fills it from the trace again, if need be. An
//! object counts as changed once an event has written to it or resized it, or once any address space
//! could write to it through a shared mapping.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::rc::{Rc, Weak};

use anyhow::{Context, Result, ensure};
use linux_raw_sys::general::PROT_WRITE;
use rustix::fs::{FallocateFlags, MemfdFlags, SeekFrom, fallocate, memfd_create, seek};
use trace_format::{Backing, Event, MAX_PAYLOAD, ObjectId, Span, digest_bytes};

use super::error::{damaged, mismatch};
use crate::trace::Trace;

const NAME_PREFIX: &str = "backspin-object-";

/// Once there are this many read-only shared views, an object with another is simply taken to change.
const MAX_VIEWS: usize = 256;

/// Clones share the files, whose contents [`Objects::save`] and [`Objects::restore`] look after.
#[derive(Clone, Default)]
pub struct Objects {
    all: BTreeMap<ObjectId, Rc<Object>>,
    /// Where any address space has ever had a shared mapping that was not writable.
    views: Rc<RefCell<Vec<View>>>,
}

type View = (Span, Weak<Object>);

struct Object {
    file: File,
    path: Rc<[u8]>,
    size: u64,
    stored: bool,
    /// Whether it may differ from its first contents.
    changed: Cell<bool>,
}

/// Copies of the objects that may have changed.
pub struct Contents(BTreeMap<ObjectId, File>);

impl Contents {
    /// The bytes that the copies take up, which leaves out their holes.
    pub fn size(&self) -> u64 {
        self.0.values().filter_map(|copy| copy.metadata().ok()).map(|it| it.blocks() * 512).sum()
    }
}

impl Objects {
    pub fn add(
        &mut self,
        trace: &Trace,
        id: ObjectId,
        size: u64,
        stored: bool,
        path: &[u8],
    ) -> Result<()> {
        ensure!(!self.all.contains_key(&id), damaged(format_args!("object {} comes twice", id.0)));
        let file = memory_file(&format!("{NAME_PREFIX}{}", id.0))?;
        let object = Object { file, path: path.into(), size, stored, changed: false.into() };
        object.fill(trace, id)?;
        self.all.insert(id, object.into());
        Ok(())
    }

    pub fn retire(&mut self, id: ObjectId) {
        self.all.remove(&id);
    }

    pub fn contains(&self, id: ObjectId) -> bool {
        self.all.contains_key(&id)
    }

    pub fn write(&self, id: ObjectId, offset: u64, bytes: &[u8]) -> Result<()> {
        let written = self.file(id, true)?.write_all_at(bytes, offset);
        written.map_err(|error| damaged(format_args!("object {}: {error}", id.0)))
    }

    pub fn clear(&self, id: ObjectId, offset: u64, length: u64) -> Result<()> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let cleared = fallocate(self.file(id, true)?, hole, offset, length);
        cleared.map_err(|error| damaged(format_args!("object {}: {error}", id.0)))
    }

    pub fn resize(&self, id: ObjectId, size: u64) -> Result<()> {
        resize(self.file(id, true)?, size)
    }

    /// Plays an `ObjectCheck`.
    pub fn check(&self, id: ObjectId, offset: u64, length: u32, digest: u32) -> Result<()> {
        ensure!(length as usize <= MAX_PAYLOAD, damaged(format_args!("a check of {length} bytes")));
        let mut bytes = vec![0; length as usize];
        let is_whole = self.file(id, false)?.read_exact_at(&mut bytes, offset).is_ok();
        if is_whole && digest_bytes(&bytes) == digest {
            return Ok(());
        }
        let path = self.path(id).unwrap_or_default();
        Err(mismatch(
            format_args!("{:?} to hold what it did in the recording", OsStr::from_bytes(&path)),
            "that it was changed from outside the recording while it was mapped, so the replay \
             up to here may have shown its older contents",
        ))
    }

    /// The file for a task to map. [`Self::expect`] must hear of the mapping.
    pub fn file_to_map(&self, id: ObjectId) -> Result<&File> {
        self.file(id, false)
    }

    /// The object's file. With `to_change`, checkpoints hold its contents from now on.
    fn file(&self, id: ObjectId, to_change: bool) -> Result<&File> {
        let missing = || damaged(format_args!("object {} does not exist", id.0));
        let object = self.all.get(&id).ok_or_else(missing)?;
        object.changed.set(object.changed.get() || to_change);
        Ok(&object.file)
    }

    /// Notes the objects that the program can write to after an event that changes mappings. Returns
    /// whether a file is newly among them.
    pub fn expect(&self, event: &Event) -> bool {
        let mut is_news = false;
        let mut mark = |object: &Object| is_news |= !object.changed.replace(true) && object.stored;
        match *event {
            Event::Map { range, protection, backing: Backing::Shared { object, .. } } => {
                let Some(object) = self.all.get(&object) else { return false };
                let (mut views, viewed) = (self.views.borrow_mut(), Rc::downgrade(object));
                views.retain(|(_, object)| object.strong_count() != 0);
                if protection & PROT_WRITE != 0 || views.len() == MAX_VIEWS {
                    mark(object);
                } else if !views.iter().any(|view| view.0 == range && view.1.ptr_eq(&viewed)) {
                    views.push((range, viewed));
                }
            }
            Event::Protect { protection, .. } if protection & PROT_WRITE == 0 => {}
            Event::Protect { range, .. }
            | Event::Advise { range, .. }
            | Event::Remap { from: range, .. } => {
                // A length of zero asks `mremap` for a second view.
                let range = Span { length: range.length.max(1), ..range };
                for (_, object) in self.views.borrow().iter().filter(|it| it.0.overlaps(range)) {
                    object.upgrade().iter().for_each(|object| mark(object));
                }
            }
            _ => {}
        }
        is_news
    }

    /// Whether the file that `/proc/PID/maps` shows under `name` may differ from its first contents.
    pub fn has_changed(&self, name: &Path) -> bool {
        self.stored_as(name).is_some_and(|id| self.all[&id].changed.get())
    }

    pub fn path(&self, id: ObjectId) -> Option<Rc<[u8]>> {
        self.all.get(&id).map(|object| object.path.clone())
    }

    /// The stored object that `/proc/PID/maps` shows under `name`.
    pub fn stored_as(&self, name: &Path) -> Option<ObjectId> {
        let (_, rest) = name.to_str()?.split_once(NAME_PREFIX)?;
        let id = ObjectId(rest.split(' ').next()?.parse().ok()?);
        self.all.get(&id)?.stored.then_some(id)
    }

    pub fn save(&self) -> Result<Contents> {
        let mut copies = BTreeMap::new();
        for (id, object) in self.all.iter().filter(|(_, object)| object.changed.get()) {
            let copy = memory_file("backspin-checkpoint")?;
            copy_sparse(&object.file, &copy).context("cannot copy shared memory")?;
            copies.insert(*id, copy);
        }
        Ok(Contents(copies))
    }

    /// Puts back the contents from when these objects were saved, in the files that tasks map.
    pub fn restore(&self, trace: &Trace, saved: &Contents) -> Result<()> {
        for (id, object) in &self.all {
            let copy = saved.0.get(id);
            if object.changed.get() || copy.is_some() {
                object.changed.set(true);
                // Truncating would also drop the pages that private mappings have written to.
                let everything = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(&object.file, everything, 0, object.file.metadata()?.len().max(1))?;
                match copy {
                    Some(copy) => copy_sparse(copy, &object.file)?,
                    None => object.fill(trace, *id)?,
                }
                object.changed.set(copy.is_some());
            }
        }
        Ok(())
    }
}

impl Object {
    /// Gives the file, which holds only zeros, its first contents.
    fn fill(&self, trace: &Trace, id: ObjectId) -> Result<()> {
        if self.stored {
            trace.copy_object(id, &self.file)?;
        }
        resize(&self.file, self.size)
    }
}

fn resize(file: &File, size: u64) -> Result<()> {
    file.set_len(size).map_err(|error| damaged(format_args!("an object of {size} bytes: {error}")))
}

fn memory_file(name: &str) -> Result<File> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC);
    Ok(file.context("cannot hold a mapped file; raise the limit on open files")?.into())
}

/// Makes `to`, which holds only zeros, equal to `from`. Holes cost nothing.
fn copy_sparse(from: &File, to: &File) -> io::Result<()> {
    to.set_len(from.metadata()?.len())?;
    let mut buffer = vec![0; 64 << 10];
    let mut offset = 0;
    loop {
        offset = match seek(from, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            start => start?,
        };
        let end = seek(from, SeekFrom::Hole(offset))?;
        while offset < end {
            let length = buffer.len().min((end - offset) as usize);
            from.read_exact_at(&mut buffer[..length], offset)?;
            to.write_all_at(&buffer[..length], offset)?;
            offset += length as u64;
        }
    }
}
