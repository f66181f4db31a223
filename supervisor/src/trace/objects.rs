//! The content-addressed copies of mapped files, and the index that finds them.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use trace_format::ObjectId;
use trace_format::framing::IndexEntry;
use zerocopy::{FromZeros, IntoBytes};

use super::files::{Directory, INDEX};
use super::{Damaged, contents};

/// A copy has this name until it is whole.
const PARTIAL: &str = "partial-object";

fn name_of(address: blake3::Hash) -> String {
    format!("object-{}", address.to_hex())
}

pub struct ObjectWriter {
    directory: Directory,
    index: File,
    /// The sizes of the copies so far. A file of another size cannot be a repeat.
    sizes: HashSet<u64>,
    length: u64,
}

impl ObjectWriter {
    pub fn create(directory: Directory) -> io::Result<Self> {
        Ok(Self { index: directory.create(INDEX)?, directory, sizes: HashSet::new(), length: 0 })
    }

    pub fn store(&mut self, id: ObjectId, file: &File, size: u64) -> io::Result<()> {
        let address = match self.find(file, size)? {
            Some(address) => address,
            None => self.copy(file, size)?,
        };
        let entry = IndexEntry::new(id, size, address.into());
        self.length += size_of::<IndexEntry>() as u64;
        self.index.write_all_at(entry.as_bytes(), IndexEntry::offset(id))
    }

    fn find(&self, file: &File, size: u64) -> io::Result<Option<blake3::Hash>> {
        if !self.sizes.contains(&size) {
            return Ok(None);
        }
        let address = contents::scan(file, size, None)?.address;
        Ok(self.directory.contains(&name_of(address)).then_some(address))
    }

    fn copy(&mut self, file: &File, size: u64) -> io::Result<blake3::Hash> {
        let copy = self.directory.create(PARTIAL)?;
        copy.set_len(size)?;
        let contents = contents::scan(file, size, Some(&copy))?;
        self.directory.rename(PARTIAL, &name_of(contents.address))?;
        self.sizes.insert(size);
        self.length += contents.data_length;
        Ok(contents.address)
    }

    /// The bytes written, holes aside.
    pub fn length(&self) -> u64 {
        self.length
    }
}

/// An object's first contents, as they lie in the trace.
pub struct StoredObject {
    id: ObjectId,
    address: blake3::Hash,
    pub size: u64,
    pub path: PathBuf,
    pub file: File,
}

impl StoredObject {
    pub(super) fn open(directory: &Directory, trace: &Path, id: ObjectId) -> Result<Self> {
        let bad = |problem| Damaged::BadObject { id, problem };
        let mut entry = IndexEntry::new_zeroed();
        directory
            .read(INDEX)
            .and_then(|index| index.read_exact_at(entry.as_mut_bytes(), IndexEntry::offset(id)))
            .map_err(|error| bad(format!("is missing from the index ({error})")))?;
        ensure!(entry.is_intact_for(id), bad("has a bad checksum in the index".into()));

        let (address, size) = (blake3::Hash::from(entry.address), entry.size.get());
        let name = name_of(address);
        let file =
            directory.read(&name).map_err(|error| bad(format!("({name}) is lost: {error}")))?;
        ensure!(file.metadata()?.len() == size, bad(format!("({name}) has the wrong size")));
        Ok(Self { id, address, size, path: trace.join(name), file })
    }

    pub(super) fn copy_to(&self, into: &File) -> Result<()> {
        let name = name_of(self.address);
        let copy = || {
            if into.metadata()?.len() < self.size {
                into.set_len(self.size)?;
            }
            contents::scan(&self.file, self.size, Some(into))
        };
        let contents = copy().with_context(|| format!("cannot copy {name} out of the trace"))?;
        ensure!(
            contents.address == self.address,
            Damaged::BadObject { id: self.id, problem: format!("({name}) has a bad checksum") }
        );
        Ok(())
    }

    /// Whether `file` holds exactly what was recorded.
    pub fn matches(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|metadata| metadata.len() == self.size)
            && contents::scan(file, self.size, None).is_ok_and(|it| it.address == self.address)
    }
}
