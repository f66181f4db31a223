//! An open trace.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, ensure};
use trace_format::{Header, ObjectId};

use super::chunks::Chunk;
use super::files::{Directory, EVENTS};
use super::{Cursor, Damaged, StoredObject};

#[derive(Debug, thiserror::Error)]
#[error(
    "{path:?} is not a trace that can be read ({cause}); name a directory that `backspin record` \
     wrote and that you may read"
)]
pub struct NotATrace {
    path: PathBuf,
    cause: String,
}

/// Clones are cheap, and share the open files.
#[derive(Clone)]
pub struct Trace {
    path: Rc<Path>,
    directory: Rc<Directory>,
    events: Rc<File>,
    header: Rc<Chunk>,
}

impl Trace {
    /// Reads the header only: later damage is found on reaching it.
    pub fn open(path: &Path) -> Result<Self> {
        let not_a_trace = |cause| NotATrace { path: path.into(), cause };
        let (directory, path) = path
            .canonicalize()
            .and_then(|path| Ok((Directory::open(&path)?, path)))
            .map_err(|error| not_a_trace(error.to_string()))?;
        let events = directory.read(EVENTS).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => not_a_trace("it holds no events file".into()),
            _ => not_a_trace(format!("its events file: {error}")),
        })?;
        let header = Chunk::read_first(&events)?;
        ensure!(
            postcard::from_bytes::<Header>(&header.contents).is_ok(),
            Damaged::BadContents("its header cannot be decoded".into())
        );
        Ok(Self {
            path: path.into(),
            directory: directory.into(),
            events: events.into(),
            header: header.into(),
        })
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
        self.stored_object(id)?.copy_to(into)
    }

    /// Opens a stored object in place. Unlike [`Self::copy_object`], this verifies no contents.
    pub fn stored_object(&self, id: ObjectId) -> Result<StoredObject> {
        StoredObject::open(&self.directory, &self.path, id)
    }
}
