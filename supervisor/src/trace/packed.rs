//! A trace as one file: a table, an index, the copies of mapped files, and then the events.
//!
//! It is read in place. Nothing from it is ever written to disk, so no name in it can choose a path.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use trace_format::ObjectId;
use trace_format::framing::{IndexEntry, PackedEntry, PackedTable, Preamble};
use zerocopy::{FromZeros, IntoBytes};

use super::chunks::{Chunk, check_preamble, read_whole};
use super::contents::SparseHasher;
use super::objects::write_to;
use super::parts::{Part, PartName};
use super::snapshots::Listed;
use super::{Damaged, StoredObject, attachments};

const TABLE: u64 = size_of::<Preamble>() as u64;

/// Where the entry with this number lies. The copies start where one more entry would.
pub fn entry_offset(number: u64) -> u64 {
    TABLE + size_of::<PackedTable>() as u64 + number * size_of::<PackedEntry>() as u64
}

/// Snapshots and stores of pages are packed as they are. Their entries have their numbers added to
/// these ids, which no recording reaches.
const SNAPSHOTS: u32 = 0x6000_0000;
const STORES: u32 = 0x7000_0000;

pub fn id_of_part(name: PartName) -> ObjectId {
    let number = |number: u32| number % (STORES - SNAPSHOTS);
    match name {
        PartName::Snapshot(it) => ObjectId(SNAPSHOTS + number(it)),
        PartName::Pages(it) => ObjectId(STORES + number(it)),
        PartName::Segment(_) => unreachable!("a pack has its events in one piece"),
    }
}

pub struct Packed {
    file: Arc<File>,
    table: PackedTable,
    /// Copies that a debugger has asked for, which it may open by their paths at any time.
    in_memory: Mutex<HashMap<ObjectId, File>>,
}

impl Packed {
    pub fn open(file: File) -> Result<Self> {
        check_preamble(&file, Preamble::PACKED)?;
        let mut table = PackedTable::new_zeroed();
        read_whole(&file, table.as_mut_bytes(), TABLE)?;
        ensure!(table.is_intact(), Damaged::BadChecksum { offset: TABLE });
        let length = file.metadata()?.len();
        ensure!(table.header.get() <= length, Damaged::CutShort { offset: length });
        Ok(Self { file: file.into(), table, in_memory: Mutex::default() })
    }

    pub fn header(&self) -> Result<Chunk> {
        Chunk::read(&self.file, self.table.header.get())
    }

    /// `sought` is the object to blame for damage.
    fn read_entry(&self, number: u64, sought: ObjectId) -> Result<PackedEntry> {
        let mut entry = PackedEntry::new_zeroed();
        read_whole(&self.file, entry.as_mut_bytes(), entry_offset(number))?;
        let problem = "has a bad checksum in the index".into();
        ensure!(entry.is_intact(), Damaged::BadObject { id: sought, problem });
        Ok(entry)
    }

    fn search(&self, id: ObjectId) -> Result<Option<PackedEntry>> {
        let mut range = 0..u64::from(self.table.objects.get());
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            let entry = self.read_entry(middle, id)?;
            match entry.object.id().cmp(&id) {
                std::cmp::Ordering::Less => range.start = middle + 1,
                std::cmp::Ordering::Equal => return Ok(Some(entry)),
                std::cmp::Ordering::Greater => range.end = middle,
            }
        }
        Ok(None)
    }

    fn find(&self, id: ObjectId) -> Result<PackedEntry> {
        let problem = "is missing from the index".into();
        Ok(self.search(id)?.ok_or(Damaged::BadObject { id, problem })?)
    }

    pub fn part(&self, name: PartName) -> Result<Part> {
        let entry =
            self.search(id_of_part(name))?.ok_or_else(|| name.lost("it is not in the index"))?;
        Ok(self.part_at(name, &entry))
    }

    fn part_at(&self, name: PartName, entry: &PackedEntry) -> Part {
        let (place, length) = (entry.offset.get(), entry.data_length.get());
        Part { name, file: self.file.clone(), place, offset: 0, length }
    }

    /// A damaged entry is left for whoever needs it to report.
    pub fn snapshots(&self) -> Vec<Listed> {
        let last_first = (0..self.table.objects.get().into()).rev();
        let entries =
            last_first.map_while(|number| self.read_entry(number, ObjectId(SNAPSHOTS)).ok());
        let mut listed = Vec::new();
        for entry in entries.take_while(|entry| entry.object.id().0 >= SNAPSHOTS) {
            if let id @ ..STORES = entry.object.id().0 {
                let (number, offset) = (id - SNAPSHOTS, Some(entry.object.size.get()));
                let part = Ok(self.part_at(PartName::Snapshot(number), &entry));
                listed.push(Listed { number, part, offset });
            }
        }
        listed.reverse();
        listed
    }

    pub fn attachment_ids(&self) -> Result<Vec<ObjectId>> {
        let last_first = (0..self.table.objects.get().into()).rev();
        let ids =
            last_first.map(|number| Ok(self.read_entry(number, attachments::FIRST)?.object.id()));
        ids.take_while(|id| !matches!(id, Ok(id) if *id < attachments::FIRST)).collect()
    }

    pub fn attachment(&self, id: ObjectId, max_size: u64) -> Result<Option<Vec<u8>>> {
        let Some(size) = self.search(id)?.map(|entry| entry.object.size.get()) else {
            return Ok(None);
        };
        ensure!(
            size <= max_size,
            Damaged::BadObject { id, problem: "claims an impossible size".into() }
        );
        let mut bytes = vec![0; size as usize];
        self.read_object(id, |place, data| {
            bytes[place as usize..][..data.len()].copy_from_slice(data);
            Ok(())
        })?;
        Ok(Some(bytes))
    }

    pub fn entry(&self, id: ObjectId) -> Result<IndexEntry> {
        Ok(self.find(id)?.object)
    }

    /// Gives `take` each piece of a copy's data, and then verifies the whole.
    pub fn read_object(
        &self,
        id: ObjectId,
        mut take: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let bad = |problem: &str| Damaged::BadObject { id, problem: problem.into() };
        let entry = self.find(id)?;
        let (size, mut unread) = (entry.object.size.get(), entry.data_length.get());
        // A few bytes can decompress to any amount, and replay keeps copies in memory.
        let memory = rustix::system::sysinfo();
        let memory = (memory.totalram + memory.totalswap).saturating_mul(memory.mem_unit.into());
        ensure!(unread <= size.min(memory), bad("claims more data than this machine has memory"));

        let (mut hasher, mut offset) = (SparseHasher::default(), entry.offset.get());
        while unread > 0 {
            let chunk = Chunk::read(&self.file, offset)?;
            let piece = chunk.contents.split_first_chunk().and_then(|(place, data)| {
                let (place, length) = (u64::from_le_bytes(*place), data.len() as u64);
                ((1..=unread).contains(&length) && place <= size - length).then_some((place, data))
            });
            let (place, data) = piece.ok_or_else(|| bad("has a piece that does not fit it"))?;
            hasher.update(place, data);
            take(place, data)?;
            (offset, unread) = (chunk.end, unread - data.len() as u64);
        }
        ensure!(hasher.finish(size).address == entry.object.address, bad("has a bad checksum"));
        Ok(())
    }

    pub fn stored_object(&self, id: ObjectId) -> Result<StoredObject> {
        let entry = self.entry(id)?;
        let mut in_memory = self.in_memory.lock().unwrap_or_else(PoisonError::into_inner);
        let file = match in_memory.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => {
                let file = File::from(memfd_create("backspin-unpacked", MemfdFlags::CLOEXEC)?);
                file.set_len(entry.size.get())?;
                self.read_object(id, write_to(&file))?;
                room.insert(file)
            }
        };
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        Ok(StoredObject::new(entry, path.into(), file.try_clone()?))
    }
}
