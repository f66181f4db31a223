//! A trace as one file: a table, an index, the copies of mapped files, and then the events.
//!
//! It is read in place. Nothing from it is ever written to disk, so no name in it can choose a path.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use trace_format::framing::{IndexEntry, PackedEntry, PackedTable, Preamble};
use trace_format::{Event, ObjectId};
use zerocopy::{FromZeros, IntoBytes};

use super::chunks::{Chunk, ChunkWriter, check_preamble, read_whole};
use super::contents::SparseHasher;
use super::objects::write_to;
use super::{Damaged, StoredObject, Trace};
use crate::progress::Progress;

const TABLE: u64 = size_of::<Preamble>() as u64;
const INDEX: u64 = TABLE + size_of::<PackedTable>() as u64;
const ENTRY_SIZE: u64 = size_of::<PackedEntry>() as u64;
/// Nobody waits on the packer as a program does on the recorder.
const COMPRESSION_LEVEL: i32 = 6;

pub struct Packed {
    file: File,
    table: PackedTable,
    /// Copies that a debugger has asked for, which it may open by their paths at any time.
    in_memory: RefCell<HashMap<ObjectId, File>>,
}

impl Packed {
    pub fn open(file: File) -> Result<Self> {
        check_preamble(&file, Preamble::PACKED)?;
        let mut table = PackedTable::new_zeroed();
        read_whole(&file, table.as_mut_bytes(), TABLE)?;
        ensure!(table.is_intact(), Damaged::BadChecksum { offset: TABLE });
        let length = file.metadata()?.len();
        ensure!(table.header.get() <= length, Damaged::CutShort { offset: length });
        Ok(Self { file, table, in_memory: RefCell::default() })
    }

    pub fn header(&self) -> Result<Chunk> {
        Chunk::read(&self.file, self.table.header.get())
    }

    fn find(&self, id: ObjectId) -> Result<PackedEntry> {
        let bad = |problem: &str| Damaged::BadObject { id, problem: problem.into() };
        let mut range = 0..u64::from(self.table.objects.get());
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            let mut entry = PackedEntry::new_zeroed();
            read_whole(&self.file, entry.as_mut_bytes(), INDEX + middle * ENTRY_SIZE)?;
            ensure!(entry.is_intact(), bad("has a bad checksum in the index"));
            match entry.object.id().cmp(&id) {
                std::cmp::Ordering::Less => range.start = middle + 1,
                std::cmp::Ordering::Equal => return Ok(entry),
                std::cmp::Ordering::Greater => range.end = middle,
            }
        }
        Err(bad("is missing from the index").into())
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
        let mut in_memory = self.in_memory.borrow_mut();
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

/// Writes `trace` to `file`, which is empty, verifying it on the way. Returns false for a trace
/// that is cut short, whose whole chunks are packed all the same.
pub fn pack(trace: &Trace, file: &File) -> Result<bool> {
    let survey = Survey::of(trace)?;
    let progress = Progress::new("packing");
    let (mut done, total) = (0, trace.size()?);
    let mut advance = |bytes: u64| {
        done += bytes;
        progress.show(done, total);
    };

    let copies = INDEX + survey.objects.len() as u64 * ENTRY_SIZE;
    let mut chunks = ChunkWriter::new(file.try_clone()?, copies, COMPRESSION_LEVEL)?;
    let mut places = HashMap::new();
    for (number, &id) in (0..).zip(&survey.objects) {
        let object = trace.entry(id)?;
        let (offset, data_length) = match places.entry(object.address) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(room) => {
                let (offset, mut data_length) = (chunks.length(), 0);
                trace.read_object(id, |place, data| {
                    data_length += data.len() as u64;
                    advance(data.len() as u64);
                    chunks.append(&[&place.to_le_bytes(), data].concat())
                })?;
                *room.insert((offset, data_length))
            }
        };
        let entry = PackedEntry::new(object, offset, data_length);
        file.write_all_at(entry.as_bytes(), INDEX + number * ENTRY_SIZE)?;
    }

    let table = PackedTable::new(survey.objects.len() as u32, chunks.length());
    let mut offset = trace.header.offset;
    while offset < survey.end {
        let chunk = Chunk::read(&trace.events, offset)?;
        chunks.append(&chunk.contents)?;
        advance(chunk.end - offset);
        offset = chunk.end;
    }
    // Last, so that nobody takes an unfinished file for a trace.
    file.write_all_at(&[Preamble::PACKED.as_bytes(), table.as_bytes()].concat(), 0)?;
    Ok(survey.is_whole)
}

/// What there is to pack. A trace that is still being recorded may grow afterwards.
struct Survey {
    /// In order.
    objects: Vec<ObjectId>,
    end: u64,
    is_whole: bool,
}

impl Survey {
    fn of(trace: &Trace) -> Result<Self> {
        let progress = Progress::new("checking");
        let (mut cursor, mut objects) = (trace.cursor(), std::collections::BTreeSet::new());
        let is_whole = loop {
            match cursor.read() {
                Ok(Some(entry)) => {
                    if let Event::Object { id, stored: true, .. } = entry.event() {
                        objects.insert(trace.entry(id)?.id());
                    }
                    cursor.report_to(&progress);
                }
                Ok(None) => break true,
                Err(error) => match error.downcast_ref() {
                    Some(Damaged::CutShort { .. }) => break false,
                    _ => return Err(error),
                },
            }
        };
        Ok(Self { objects: objects.into_iter().collect(), end: cursor.end_of_chunk(), is_whole })
    }
}
