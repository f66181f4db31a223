//! Writes a trace as one file, which [`super::packed`] reads.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use trace_format::framing::{IndexEntry, PackedEntry, PackedTable, Preamble};
use trace_format::{Event, ObjectId};
use zerocopy::IntoBytes;

use super::attachments::{self, Attachment};
use super::chunks::{Chunk, ChunkWriter};
use super::packed::entry_offset;
use super::{Damaged, Trace, contents};
use crate::progress::Progress;

/// Nobody waits on the packer as a program does on the recorder. `.cargo/config.toml` leaves out the
/// compressors for higher levels.
const COMPRESSION_LEVEL: i32 = 4;

/// What there is to pack. A trace that is still being recorded may grow afterwards.
pub struct Packer<'a> {
    trace: &'a Trace,
    files: BTreeMap<ObjectId, Vec<u8>>,
    attachments: BTreeMap<ObjectId, Attachment>,
    /// Where the last whole chunk of events ends.
    end: u64,
    is_whole: bool,
}

impl<'a> Packer<'a> {
    /// Reads the events through, which verifies them.
    pub fn new(trace: &'a Trace) -> Result<Self> {
        let progress = Progress::new("checking");
        let (mut cursor, mut files) = (trace.cursor(), BTreeMap::new());
        let is_whole = loop {
            match cursor.read() {
                Ok(Some(entry)) => {
                    if let Event::Object { id, stored: true, path, .. } = entry.event() {
                        files.insert(
                            trace.entry(id)?.id(),
                            path.0.iter().take(4096).copied().collect(),
                        );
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
        let zone = trace.time_zone()?.map(|zone| (attachments::TIME_ZONE, Attachment::Bytes(zone)));
        let attachments = zone.into_iter().collect();
        Ok(Self { trace, files, attachments, end: cursor.end_of_chunk(), is_whole })
    }

    /// The stored objects, each with the path that it had.
    pub fn files(&self) -> &BTreeMap<ObjectId, Vec<u8>> {
        &self.files
    }

    /// False for a trace that is cut short, whose whole chunks are packed all the same.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// A pack that is packed again keeps its attachments, but for those that these replace.
    pub fn attach(&mut self, mut attachments: BTreeMap<ObjectId, Attachment>) {
        self.attachments.append(&mut attachments);
    }

    /// Writes to `file`, which is empty, and verifies each copy on the way.
    pub fn write(&self, file: &File) -> Result<()> {
        let trace = self.trace;
        let kept = self.files.keys().copied().chain(trace.attachment_ids()?);
        let mut objects: BTreeMap<_, _> = kept.map(|id| (id, None)).collect();
        objects.extend(self.attachments.iter().map(|(id, attachment)| (*id, Some(attachment))));

        let start = entry_offset(objects.len() as u64);
        let mut out = Out {
            chunks: ChunkWriter::new(file.try_clone()?, start, COMPRESSION_LEVEL)?,
            places: HashMap::new(),
            progress: Progress::new("packing"),
            done: 0,
            total: trace.size()?,
        };
        for (number, (&id, attachment)) in (0..).zip(&objects) {
            let entry = match attachment {
                Some(attachment) => out.add_attachment(id, attachment)?,
                None => out.add_object(trace, id)?,
            };
            file.write_all_at(entry.as_bytes(), entry_offset(number))?;
        }

        let table = PackedTable::new(objects.len() as u32, out.chunks.length());
        let mut offset = trace.header.offset;
        while offset < self.end {
            let chunk = Chunk::read(&trace.events, offset)?;
            out.chunks.append(&chunk.contents)?;
            out.advance(chunk.end - offset);
            offset = chunk.end;
        }
        Ok(file.write_all_at(&[Preamble::PACKED.as_bytes(), table.as_bytes()].concat(), 0)?)
    }
}

struct Out {
    chunks: ChunkWriter,
    /// The offset and the data length of the contents that have been written, by their address.
    places: HashMap<[u8; 32], (u64, u64)>,
    progress: Progress,
    done: u64,
    total: u64,
}

impl Out {
    fn add_object(&mut self, trace: &Trace, id: ObjectId) -> Result<PackedEntry> {
        let object = trace.entry(id)?;
        if !self.places.contains_key(&object.address) {
            let (offset, mut data_length) = (self.chunks.length(), 0);
            trace.read_object(id, |place, data| {
                data_length += data.len() as u64;
                self.advance(data.len() as u64);
                self.add_piece(place, data)
            })?;
            self.places.insert(object.address, (offset, data_length));
        }
        let (offset, data_length) = self.places[&object.address];
        Ok(PackedEntry::new(object, offset, data_length))
    }

    fn add_attachment(&mut self, id: ObjectId, attachment: &Attachment) -> Result<PackedEntry> {
        let (file, offset) = (attachment.open()?, self.chunks.length());
        let size = file.metadata()?.len();
        let contents = contents::scan(&file, size, |place, data| self.add_piece(place, data))?;
        let object = IndexEntry::new(id, size, contents.address.into());
        Ok(PackedEntry::new(object, offset, contents.data_length))
    }

    fn add_piece(&mut self, place: u64, data: &[u8]) -> io::Result<()> {
        self.chunks.append(&[&place.to_le_bytes(), data].concat())
    }

    fn advance(&mut self, bytes: u64) {
        self.done += bytes;
        self.progress.show(self.done, self.total);
    }
}
