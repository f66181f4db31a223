//! The content-addressed copies of mapped files, and the index that finds them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::fs::{FallocateFlags, fallocate};
use trace_format::ObjectId;
use trace_format::framing::IndexEntry;
use zerocopy::{FromZeros, IntoBytes};

use super::files::{Directory, INDEX, TIME_ZONE, blame};
use super::original::Original;
use super::reserve::Reserve;
use super::sharing::{self, Neighbours};
use super::writer::spend;
use super::{Damaged, contents, zone};

/// Cloning a file first writes it to its disk, which takes longer than copying a smaller one.
const LEAST_CLONE: u64 = 16 << 20;
/// A copy has this name until it is whole.
const PARTIAL: &str = "partial-object";

fn name_of(address: blake3::Hash) -> String {
    format!("object-{}", address.to_hex())
}

/// Whether a file of this name in a trace is a copy, whole or not.
pub fn is_copy(name: &str) -> bool {
    name == PARTIAL
        || name.strip_prefix("object-").is_some_and(|it| blake3::Hash::from_hex(it).is_ok())
}

/// Whether a file holds nothing but intact entries, and the zeros between them.
pub fn is_index(file: &File) -> bool {
    let length = file.metadata().map_or(1, |status| status.len());
    let (mut reader, mut entry) = (BufReader::new(file), IndexEntry::new_zeroed());
    (0..length.div_ceil(size_of::<IndexEntry>() as u64)).all(|id| {
        reader.read_exact(entry.as_mut_bytes()).is_ok()
            && (entry.as_bytes().iter().all(|byte| *byte == 0)
                || entry.is_intact_for(ObjectId(id as u32)))
    })
}

pub struct ObjectWriter {
    directory: Arc<Directory>,
    index: File,
    /// The sizes of the copies so far. A file of another size cannot be a repeat.
    sizes: HashSet<u64>,
    neighbours: Neighbours,
    reserve: Reserve,
    length: u64,
    /// Only where objects are ever [released](Self::release).
    uses: Option<Uses>,
}

#[derive(Default)]
struct Uses {
    addresses: BTreeMap<ObjectId, blake3::Hash>,
    /// How many objects have each copy, and its length.
    copies: HashMap<blake3::Hash, (u32, u64)>,
    added: u64,
}

impl ObjectWriter {
    /// It also copies the host's time zone.
    pub fn create(directory: Arc<Directory>, reserve: Reserve, releases: bool) -> io::Result<Self> {
        let (index, zone) = (directory.create(INDEX)?, zone::of_this_host());
        // A trace replays without either of these, so their failure must not stop the program.
        let _ = index.try_lock();
        let _ = directory.create(TIME_ZONE).and_then(|mut file| file.write_all(&zone));
        let neighbours = Neighbours::of(&directory.path);
        let (sizes, length) = (HashSet::new(), zone.len() as u64);
        Ok(Self {
            index,
            directory,
            neighbours,
            reserve,
            sizes,
            length,
            uses: releases.then(Uses::default),
        })
    }

    /// It adds no more than `room` bytes of data, and leaves no part of a copy that fails.
    pub fn store(&mut self, id: ObjectId, original: &mut Original, room: u64) -> io::Result<()> {
        let room = spend(room, size_of::<IndexEntry>())?;
        let before = self.length;
        let address = match self.find(original, room)? {
            Some(address) => address,
            None => {
                self.check_reserve(original)?;
                let copy = self.directory.create(PARTIAL)?;
                let copied = self.copy(original, &copy, room);
                copied.inspect_err(|_| drop(self.directory.remove(PARTIAL)))?
            }
        };
        if let Some(uses) = &mut self.uses {
            uses.addresses.insert(id, address);
            uses.added += self.length - before;
            uses.copies.entry(address).or_insert((0, self.length - before)).0 += 1;
        }
        let entry = IndexEntry::new(id, original.size, address.into());
        self.length += size_of::<IndexEntry>() as u64;
        self.index.write_all_at(entry.as_bytes(), IndexEntry::offset(id))
    }

    /// The size of all the copies that there have been, where they are ever released.
    pub fn added(&self) -> u64 {
        self.uses.as_ref().map_or(0, |uses| uses.added)
    }

    /// The size of these objects' copies, likewise.
    pub fn length_of(&self, ids: impl Iterator<Item = ObjectId>) -> u64 {
        let Some(Uses { addresses, copies, .. }) = &self.uses else { return 0 };
        let used: HashSet<_> = ids.filter_map(|id| addresses.get(&id)).collect();
        used.into_iter().map(|address| copies[address].1).sum()
    }

    /// For an object that no event which is kept names. Its copy goes, unless another has the same.
    pub fn release(&mut self, id: ObjectId) -> Option<()> {
        /// So many entries of the index make whole pages.
        const GROUP: u32 = 256;

        let Uses { addresses, copies, .. } = self.uses.as_mut()?;
        let address = addresses.remove(&id)?;
        let [first, end] = [0, GROUP].map(|more| ObjectId(id.0 / GROUP * GROUP + more));
        if addresses.range(first..end).next().is_none() {
            let [start, end] = [first, end].map(IndexEntry::offset);
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.index, hole, start, end - start);
        }
        self.length -= size_of::<IndexEntry>() as u64;
        let (users, length) = copies.get_mut(&address)?;
        *users -= 1;
        if *users == 0 {
            self.length -= *length;
            copies.remove(&address);
            self.directory.remove(&name_of(address)).ok()?;
        }
        Some(())
    }

    /// The address of the file's contents, if the trace has them or can link to a neighbour's copy.
    fn find(&mut self, original: &Original, room: u64) -> io::Result<Option<blake3::Hash>> {
        let size = original.size;
        let neighbours = self.neighbours.with_size(size);
        if !self.sizes.contains(&size) && neighbours.is_empty() {
            return Ok(None);
        }
        let contents = original.scan(&mut |_, _| Ok(()))?;
        let name = name_of(contents.address);
        if !self.directory.contains(&name) {
            // A link counts in full towards the trace's size, since the trace may outlive the others.
            spend(room, contents.data_length as usize)?;
            if !neighbours
                .iter()
                .any(|it| link(&self.directory, &it.join(&name), size, contents.address))
            {
                return Ok(None);
            }
            self.directory.rename(PARTIAL, &name)?;
            self.sizes.insert(size);
            self.length += contents.data_length;
        }
        Ok(Some(contents.address))
    }

    /// Refuses a copy that cannot fit, before it has taken any room.
    fn check_reserve(&self, original: &Original) -> io::Result<()> {
        let mut room = self.reserve.room(&self.index);
        if original.most_data()? > room {
            // It may fit all the same, since pages of zeros are left out.
            original.scan(&mut |_, data| {
                self.reserve.spend(room, data.len() as u64).map(|rest| room = rest)
            })?;
        }
        Ok(())
    }

    fn copy(
        &mut self,
        original: &mut Original,
        copy: &File,
        mut room: u64,
    ) -> io::Result<blake3::Hash> {
        // A clone comes to take its own room as the file changes, so that has to be there too.
        let (size, most) = (original.size, original.most_data()?);
        let is_clone = (LEAST_CLONE..=room.min(self.reserve.room(copy))).contains(&most)
            && original.clone_into(copy)?;
        copy.set_len(size)?;
        let contents = original.scan(&mut |offset, data| {
            room = spend(room, data.len())?;
            if is_clone {
                return Ok(());
            }
            self.reserve.admit(copy, data.len() as u64)?;
            copy.write_all_at(data, offset)
        })?;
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

/// Makes `copy` the directory's partial copy, if it proves to have the right contents.
fn link(directory: &Directory, copy: &Path, size: u64, address: blake3::Hash) -> bool {
    if directory.link(copy, PARTIAL).is_err() {
        return false;
    }
    let is_sound =
        directory.read_itself(PARTIAL).is_ok_and(|it| sharing::is_sound(&it, size, address));
    if !is_sound {
        let _ = directory.remove(PARTIAL);
    }
    is_sound
}

pub fn read_entry(directory: &Directory, id: ObjectId) -> Result<IndexEntry> {
    let bad = |problem| Damaged::BadObject { id, problem };
    let mut entry = IndexEntry::new_zeroed();
    directory
        .read(INDEX)
        .and_then(|index| index.read_exact_at(entry.as_mut_bytes(), IndexEntry::offset(id)))
        .map_err(|error| blame(error, |it| bad(format!("is missing from the index ({it})"))))?;
    ensure!(entry.is_intact_for(id), bad("has a bad checksum in the index".into()));
    Ok(entry)
}

/// Takes pieces of an object, and puts each in its place in `file`.
pub fn write_to(file: &File) -> impl FnMut(u64, &[u8]) -> io::Result<()> {
    |offset, data| file.write_all_at(data, offset)
}

/// An object's first contents, as a file.
pub struct StoredObject {
    id: ObjectId,
    address: blake3::Hash,
    pub size: u64,
    pub path: PathBuf,
    pub file: File,
}

impl StoredObject {
    pub(super) fn new(entry: IndexEntry, path: PathBuf, file: File) -> Self {
        Self { id: entry.id(), address: entry.address.into(), size: entry.size.get(), path, file }
    }

    pub(super) fn open(directory: &Directory, trace: &Path, entry: IndexEntry) -> Result<Self> {
        let name = name_of(entry.address.into());
        let bad = |what| Damaged::BadObject { id: entry.id(), problem: format!("({name}) {what}") };
        let file = directory
            .read(&name)
            .map_err(|error| blame(error, |it| bad(format!("is lost: {it}"))))?;
        ensure!(entry.size == file.metadata()?.len(), bad("has the wrong size".into()));
        Ok(Self::new(entry, trace.join(name), file))
    }

    pub(super) fn read(&self, take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> Result<()> {
        let name = name_of(self.address);
        let contents = contents::scan(&self.file, self.size, take)
            .with_context(|| format!("cannot copy {name} out of the trace"))?;
        ensure!(
            contents.address == self.address,
            Damaged::BadObject { id: self.id, problem: format!("({name}) has a bad checksum") }
        );
        Ok(())
    }

    /// Whether `file` holds exactly what was recorded.
    pub fn matches(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|metadata| metadata.len() == self.size)
            && contents::address_of(file, self.size).is_ok_and(|address| address == self.address)
    }
}
