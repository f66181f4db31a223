//! An open trace: a directory, or a packed file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use trace_format::framing::{IndexEntry, MAX_OBJECT, Preamble};
use trace_format::{Header, ObjectId};
use zerocopy::IntoBytes;

use super::chunks::{Chunk, read_whole};
use super::files::{self, Directory, EVENTS, TIME_ZONE, blame};
use super::objects::{read_entry, write_to};
use super::packed::Packed;
use super::{Cursor, Damaged, StoredObject, attachments, zone};

#[derive(Debug, thiserror::Error)]
#[error(
    "{path:?} is not a trace that can be read ({cause}); name a directory that `backspin record` \
     wrote, or a file that `backspin pack` wrote, and that you may read"
)]
pub struct NotATrace {
    path: PathBuf,
    cause: String,
}

impl NotATrace {
    pub(super) fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.into(), cause: cause.to_string() }
    }

    /// For a directory whose events file cannot be opened.
    pub(super) fn for_events(path: &Path, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::new(path, "it holds no events file"),
            _ => Self::new(path, format_args!("its events file: {error}")),
        }
    }
}

/// Clones are cheap, and share the open files.
#[derive(Clone)]
pub struct Trace {
    path: Rc<Path>,
    store: Rc<Store>,
    pub(super) events: Rc<File>,
    pub(super) header: Rc<Chunk>,
}

/// Where the copies of mapped files are.
enum Store {
    Directory(Directory),
    Packed(Packed),
}

impl Trace {
    /// Reads the header only: later damage is found on reaching it.
    pub fn open(path: &Path) -> Result<Self> {
        let path = path.canonicalize().map_err(|error| match path.exists() {
            true => NotATrace::new(path, "it is a pipe or the like; save it to a file first"),
            false => NotATrace::new(path, error),
        })?;
        let not_a_trace = |error| blame(error, |it| NotATrace::new(&path, it));
        let (header, events, store) = if path.is_dir() {
            let directory = Directory::open(&path).map_err(not_a_trace)?;
            let events = directory
                .read(EVENTS)
                .map_err(|error| blame(error, |it| NotATrace::for_events(&path, it)))?;
            (Chunk::read_first(&events)?, events, Store::Directory(directory))
        } else {
            let file = files::open_regular(CWD, &path).map_err(not_a_trace)?;
            let is_packed = files::starts_like(&file, Preamble::PACKED);
            ensure!(is_packed, NotATrace::new(&path, "it is some other kind of file"));
            let packed = Packed::open(file.try_clone()?)?;
            (packed.header()?, file, Store::Packed(packed))
        };
        ensure!(
            postcard::from_bytes::<Header>(&header.contents).is_ok(),
            Damaged::BadContents("its header cannot be decoded".into())
        );
        let (store, events, header) = (store.into(), events.into(), header.into());
        Ok(Self { path: path.into(), store, events, header })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The version of the format that it is written in.
    pub fn version(&self) -> Result<u32> {
        let mut preamble = Preamble::CURRENT;
        read_whole(&self.events, preamble.as_mut_bytes(), 0)?;
        Ok(preamble.version.get())
    }

    pub fn is_packed(&self) -> bool {
        matches!(*self.store, Store::Packed(_))
    }

    /// The bytes that it takes, holes aside.
    pub fn size(&self) -> io::Result<u64> {
        let size = |status: fs::Metadata| status.len().min(status.blocks().saturating_mul(512));
        if self.is_packed() {
            return self.events.metadata().map(size);
        }
        let files = fs::read_dir(&self.path)?.filter_map(|entry| entry.ok()?.metadata().ok());
        Ok(files.map(size).sum())
    }

    pub fn header(&self) -> Header<'_> {
        postcard::from_bytes(&self.header.contents).expect("it was decoded on opening")
    }

    /// A cursor at the first event.
    pub fn cursor(&self) -> Cursor {
        Cursor::after(self.events.clone(), self.header.clone())
    }

    /// Writes a stored object's first contents to `into`, which is empty or all zeros, and grows it
    /// to their size. Holes stay holes. On an error, what was written must not be used.
    pub fn copy_object(&self, id: ObjectId, into: &File) -> Result<()> {
        let size = self.entry(id)?.size.get();
        if into.metadata()?.len() < size {
            into.set_len(size).context("cannot make room for a mapped file")?;
        }
        self.read_object(id, write_to(into))
    }

    /// A stored object as a file. Unlike [`Self::copy_object`], this may verify no contents.
    pub fn stored_object(&self, id: ObjectId) -> Result<StoredObject> {
        let entry = self.entry(id)?;
        match &*self.store {
            Store::Directory(directory) => StoredObject::open(directory, &self.path, entry),
            Store::Packed(packed) => packed.stored_object(id),
        }
    }

    /// The hash of a stored object's contents.
    pub fn address_of(&self, id: ObjectId) -> Result<[u8; 32]> {
        Ok(self.entry(id)?.address)
    }

    pub fn size_of(&self, id: ObjectId) -> Result<u64> {
        Ok(self.entry(id)?.size.get())
    }

    /// As [`zone::of_this_host`] gave it while recording. Early traces have none.
    pub fn time_zone(&self) -> Result<Option<Vec<u8>>> {
        let Store::Directory(directory) = &*self.store else {
            return self.attachment(attachments::TIME_ZONE, zone::MAX_SIZE);
        };
        let (Ok(file), mut bytes) = (directory.read(TIME_ZONE), Vec::new()) else {
            return Ok(None);
        };
        file.take(zone::MAX_SIZE).read_to_end(&mut bytes).context("cannot read the trace")?;
        Ok(Some(bytes))
    }

    /// Only a pack has any.
    pub fn attachment(&self, id: ObjectId, max_size: u64) -> Result<Option<Vec<u8>>> {
        match &*self.store {
            Store::Directory(_) => Ok(None),
            Store::Packed(packed) => packed.attachment(id, max_size),
        }
    }

    pub(super) fn attachment_ids(&self) -> Result<Vec<ObjectId>> {
        match &*self.store {
            Store::Directory(_) => Ok(Vec::new()),
            Store::Packed(packed) => packed.attachment_ids(),
        }
    }

    pub(super) fn entry(&self, id: ObjectId) -> Result<IndexEntry> {
        let entry = match &*self.store {
            Store::Directory(directory) => read_entry(directory, id)?,
            Store::Packed(packed) => packed.entry(id)?,
        };
        let problem = "claims an impossible size".into();
        ensure!(entry.size.get() <= MAX_OBJECT, Damaged::BadObject { id, problem });
        Ok(entry)
    }

    /// Gives `take` each offset and the data there, zeros aside, and then verifies the whole.
    pub(super) fn read_object(
        &self,
        id: ObjectId,
        take: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        match &*self.store {
            Store::Directory(_) => self.stored_object(id)?.read(take),
            Store::Packed(packed) => packed.read_object(id, take),
        }
    }
}
