//! Writes a trace as one file, which [`super::packed`] reads.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use trace_format::framing::{IndexEntry, PackedEntry, PackedTable, Preamble};
use trace_format::{Event, ObjectId};
use zerocopy::IntoBytes;

use super::attachments::{self, Attachment};
use super::chunks::{ChunkWriter, read_whole};
use super::files::{Directory, is_being_recorded};
use super::packed::{entry_offset, id_of_part};
use super::parts::{Part, PartName};
use super::snapshots::{Draft, Outline, PageWriter, Source};
use super::{Cursor, Damaged, Trace, contents};
use crate::progress::Progress;

/// Nobody waits on the packer as a program does on the recorder. `.cargo/config.toml` leaves out the
/// compressors for higher levels.
const COMPRESSION_LEVEL: i32 = 4;

/// What there is to pack. A trace that is still being recorded may grow afterwards.
pub struct Packer<'a> {
    trace: &'a Trace,
    files: BTreeMap<ObjectId, Vec<u8>>,
    attachments: BTreeMap<ObjectId, Attachment>,
    /// The snapshots and their stores of pages, each snapshot with the offset of the events after it.
    parts: Vec<(Part, Option<u64>)>,
    /// At the first recorded event to pack.
    start: Cursor,
    /// Where the last whole chunk of events ends.
    end: u64,
    ending: Ending,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Whole,
    /// The recording goes on, so the pack gets an end of its own.
    Live,
    CutShort,
}

impl<'a> Packer<'a> {
    /// Packs from where `trace` starts. It reads the events through, which verifies them.
    pub fn new(trace: &'a Trace) -> Result<Self> {
        let mut packer = Self::of_events(trace, trace.cursor())?;
        packer.start.skip_snapshot();
        let (first, mut stores) = (packer.start.end_of_chunk(), BTreeSet::new());
        for snapshot in trace.snapshots() {
            let offset = snapshot.landmark.offset;
            if (first..=packer.end).contains(&offset) {
                packer.parts.push((trace.part(PartName::Snapshot(snapshot.number))?, Some(offset)));
                stores.extend(snapshot.landmark.stores.iter().copied());
            }
        }
        for store in stores {
            packer.parts.push((trace.part(PartName::Pages(store))?, None));
        }
        Ok(packer)
    }

    /// Packs from `start` on, behind a snapshot of `source`. `outline` and `source` both stand there.
    /// The snapshot is first written to `scratch`, which is an empty directory.
    pub fn after_new_snapshot(
        trace: &'a Trace,
        (start, outline): (Cursor, Outline),
        source: &mut dyn Source,
        scratch: &Path,
    ) -> Result<Self> {
        let (mut packer, scratch) = (Self::of_events(trace, start)?, Directory::open(scratch)?);
        packer.files.extend(outline.stored_objects().map(|(id, path)| (id, short_path(path))));
        let draft = Draft { outline, number: 1, offset: 0 };
        let written = draft.write(&scratch, source, &mut PageWriter::default(), &|_, _| Ok(()))?;
        packer.parts.push((Part::open(&scratch, PartName::Snapshot(draft.number))?, Some(0)));
        for store in written.stores {
            packer.parts.push((Part::open(&scratch, PartName::Pages(store))?, None));
        }
        Ok(packer)
    }

    fn of_events(trace: &'a Trace, start: Cursor) -> Result<Self> {
        let (progress, is_live) = (Progress::new("checking"), is_being_recorded(trace.path()));
        let (mut cursor, mut files) = (start.clone(), BTreeMap::new());
        let ending = loop {
            if is_live && cursor.has_passed(trace.segments.end) {
                break Ending::Live;
            }
            match cursor.read() {
                Ok(Some(entry)) => {
                    if let Event::Object { id, stored: true, path, .. } = entry.event() {
                        files.insert(trace.entry(id)?.id(), short_path(path.0));
                    }
                    cursor.report_to(&progress);
                }
                Ok(None) => break Ending::Whole,
                Err(error) => match error.downcast_ref() {
                    Some(Damaged::CutShort { .. }) if is_live => break Ending::Live,
                    Some(Damaged::CutShort { .. }) => break Ending::CutShort,
                    _ => return Err(error),
                },
            }
        };
        let zone = trace.time_zone()?.map(|zone| (attachments::TIME_ZONE, Attachment::Bytes(zone)));
        let attachments = zone.into_iter().collect();
        let (parts, end) = (Vec::new(), cursor.end_of_chunk());
        Ok(Self { trace, files, attachments, parts, start, end, ending })
    }

    /// The stored objects, each with the path that it had.
    pub fn files(&self) -> &BTreeMap<ObjectId, Vec<u8>> {
        &self.files
    }

    /// False for a trace that is cut short, whose whole chunks are packed all the same.
    pub fn is_whole(&self) -> bool {
        self.ending != Ending::CutShort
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

        let count = objects.len() + self.parts.len();
        let start = entry_offset(count as u64);
        let mut out = Out {
            chunks: ChunkWriter::new(file.try_clone()?, start, COMPRESSION_LEVEL)?,
            places: HashMap::new(),
            progress: Progress::new("packing"),
            done: 0,
            total: trace.size()?,
        };
        let mut entries = Vec::new();
        for (&id, attachment) in &objects {
            entries.push(match attachment {
                Some(attachment) => out.add_attachment(id, attachment)?,
                None => out.add_object(trace, id)?,
            });
        }
        let places = self.parts.iter().map(|(part, _)| out.add_part(part));
        let places = places.collect::<Result<Vec<_>>>()?;

        let table = PackedTable::new(count as u32, out.chunks.length());
        let moved = self.write_events(&mut out)?;
        for ((part, offset), place) in self.parts.iter().zip(places) {
            let offset =
                offset.and_then(|old| moved.range(..=old).next_back()).map_or(0, |it| *it.1);
            let object = IndexEntry::new(id_of_part(part.name), offset, [0; 32]);
            entries.push(PackedEntry::new(object, place, part.length));
        }
        entries.sort_by_key(|entry| entry.object.id());
        let head = [Preamble::PACKED.as_bytes(), table.as_bytes(), entries.as_bytes()];
        Ok(file.write_all_at(&head.concat(), 0)?)
    }

    /// Returns the new offsets of the first chunk, under zero, and of those that follow snapshots.
    fn write_events(&self, out: &mut Out) -> Result<BTreeMap<u64, u64>> {
        out.chunks.append(&self.trace.header.contents)?;
        let (mut cursor, mut moved) =
            (self.start.clone(), BTreeMap::from([(0, out.chunks.length())]));
        let cuts: BTreeSet<_> = self.parts.iter().filter_map(|(_, offset)| *offset).collect();
        while !cursor.has_passed(self.end) {
            let (before, events) = (cursor.end_of_chunk(), cursor.rest_of_chunk()?);
            let length = events.len();
            out.chunks.append(events)?;
            cursor.skip(length);
            out.advance(cursor.end_of_chunk() - before);
            if cuts.contains(&cursor.end_of_chunk()) {
                moved.insert(cursor.end_of_chunk(), out.chunks.length());
            }
        }
        if self.ending == Ending::Live {
            let end = Event::End { early: Some("it was packed while the recording went on") };
            out.chunks.append(&postcard::to_stdvec(&end)?)?;
        }
        Ok(moved)
    }
}

fn short_path(path: &[u8]) -> Vec<u8> {
    path.iter().take(4096).copied().collect()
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

    /// Copies a part as it is, verifying each chunk, and returns its place.
    fn add_part(&mut self, part: &Part) -> Result<u64> {
        let (place, mut offset, mut bytes) = (self.chunks.length(), 0, Vec::new());
        while offset < part.length {
            let end = part.chunk(offset)?.end;
            bytes.resize((end - offset) as usize, 0);
            read_whole(&part.file, &mut bytes, part.place + offset)?;
            self.chunks.append_raw(&bytes)?;
            self.advance(end - offset);
            offset = end;
        }
        Ok(place)
    }

    fn add_piece(&mut self, place: u64, data: &[u8]) -> io::Result<()> {
        self.chunks.append(&[&place.to_le_bytes(), data].concat())
    }

    fn advance(&mut self, bytes: u64) {
        self.done += bytes;
        self.progress.show(self.done, self.total);
    }
}
