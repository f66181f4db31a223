//! Seeded property tests of the format.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fastrand::Rng;
use tempfile::{TempDir, tempdir, tempfile};
use trace_format::framing::{ChunkFrame, MAX_CHUNK, Preamble};
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, ObjectId, ThreadId};
use zerocopy::IntoBytes;

use super::chunks::{Chunk, ChunkWriter};
use super::files::{EVENTS, INDEX};
use super::*;
use crate::cpu::this_cpu;

type Encoded = Vec<u8>;

fn random_bytes(rng: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

fn write_trace(fill: impl FnOnce(&mut TraceWriter)) -> TempDir {
    let directory = tempdir().unwrap();
    let mut writer =
        TraceWriter::create(directory.path(), &["a b".into(), "c".into()], Settings::default())
            .unwrap();
    fill(&mut writer);
    writer.append(&Event::End { early: None });
    writer.finish().unwrap();
    directory
}

fn random_trace(seed: u64, count: usize, max_payload: usize) -> (TempDir, Vec<Encoded>) {
    let mut rng = Rng::with_seed(seed);
    let mut events = Vec::new();
    let directory = write_trace(|writer| {
        for _ in 0..count {
            let length = rng.usize(..=max_payload) >> rng.u32(..8);
            let payload = random_bytes(&mut rng, length);
            let event = match rng.u8(..4) {
                0 => Event::Switch(ThreadId(rng.u32(..))),
                1 => Event::Return(rng.i64(..)),
                2 => Event::Clock(rng.u64(..)),
                _ => Event::Write { address: Addr(rng.u64(..)), bytes: Bytes(&payload) },
            };
            let encoded = postcard::to_stdvec(&event).unwrap();
            if rng.bool() {
                writer.append(&event)
            } else {
                writer.append_encoded(&encoded)
            }
            if rng.u8(..8) == 0 {
                writer.flush();
            }
            events.push(encoded);
        }
    });
    events.push(postcard::to_stdvec(&Event::End { early: None }).unwrap());
    (directory, events)
}

/// The events that can be read, and what ended the reading.
fn read_trace(path: &Path) -> (Vec<Encoded>, Result<(), Damaged>) {
    let mut events = Vec::new();
    let mut read = || -> Result<()> {
        let mut cursor = Trace::open(path)?.cursor();
        while let Some(entry) = cursor.read()? {
            events.push(postcard::to_stdvec(&entry.event())?);
        }
        Ok(())
    };
    let outcome = read().map_err(|error| error.downcast().unwrap());
    (events, outcome)
}

fn edit(path: impl AsRef<Path>) -> File {
    OpenOptions::new().read(true).write(true).open(path).unwrap()
}

fn flip(file: &File, bit: u64) {
    let mut byte = [0];
    file.read_exact_at(&mut byte, bit / 8).unwrap();
    file.write_all_at(&[byte[0] ^ 1 << (bit % 8)], bit / 8).unwrap();
}

fn file_with(size: u64, pieces: &[(u64, &[u8])]) -> File {
    let file = tempfile().unwrap();
    file.set_len(size).unwrap();
    pieces.iter().for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).unwrap());
    file
}

fn copy_of(trace: &TempDir, id: u32) -> Result<File> {
    let copy = tempfile()?;
    Trace::open(trace.path())?.copy_object(ObjectId(id), &copy)?;
    Ok(copy)
}

fn stored_files(trace: &TempDir) -> Vec<PathBuf> {
    let paths = fs::read_dir(trace).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| objects::is_copy(path.file_name().unwrap().to_str().unwrap())).collect()
}

#[test]
fn events_come_back_as_written() {
    for (seed, max_payload) in [(1, 0), (2, 100), (3, 10_000), (4, MAX_PAYLOAD)] {
        let (trace, events) = random_trace(seed, 300, max_payload);
        assert!(read_trace(trace.path()) == (events, Ok(())), "seed {seed}");
    }
}

#[test]
fn the_header_describes_the_command_and_the_cpu() {
    let directory = write_trace(|_| {});
    let trace = Trace::open(directory.path()).unwrap();
    assert_eq!(trace.header().command.0, b"a b\0c\0");
    let (recorded, here) = (trace.header().cpu, this_cpu());
    assert_eq!((recorded.vendor, recorded.xcr0), (here.vendor, here.xcr0));
    assert_eq!(recorded.xsave_components, here.xsave_components);
}

#[test]
fn cursors_move_independently_and_skip_raw_bytes() {
    let (directory, events) = random_trace(5, 100, 50);
    let mut cursor = Trace::open(directory.path()).unwrap().cursor();
    let mut clones = Vec::new();
    for event in &events[..100] {
        clones.push(cursor.clone());
        assert!(cursor.rest_of_chunk().unwrap().starts_with(event));
        cursor.skip(event.len());
    }
    for (mut clone, event) in clones.into_iter().zip(&events) {
        assert_eq!(clone.peek().unwrap().unwrap().encoded(), event);
        assert_eq!(clone.read().unwrap().unwrap().encoded(), event);
    }
}

#[test]
fn every_truncation_gives_the_whole_chunks_before_it() {
    let (trace, events) = random_trace(6, 60, 20);
    let file = edit(trace.path().join(EVENTS));
    let next = |chunk: &Chunk| Chunk::read(&file, chunk.end).ok();
    let chunks = std::iter::successors(Chunk::read_first(&file).ok(), next);
    let chunk_ends: Vec<u64> = chunks.map(|chunk| chunk.end).collect();
    let mut readable = events.len();
    for length in (0..file.metadata().unwrap().len()).rev() {
        file.set_len(length).unwrap();
        let (read, outcome) = read_trace(trace.path());
        assert_eq!(outcome, Err(Damaged::CutShort { offset: length }));
        assert!(events.starts_with(&read) && read.len() <= readable);
        // Only a cut into another chunk loses more events.
        assert!(read.len() == readable || chunk_ends.contains(&(length + 1)));
        readable = read.len();
    }
}

#[test]
fn every_flipped_bit_is_named_on_reaching_it() {
    let (trace, events) = random_trace(7, 40, 10);
    let file = edit(trace.path().join(EVENTS));
    let mut readable = 0;
    for bit in 0..8 * file.metadata().unwrap().len() {
        flip(&file, bit);
        let (read, outcome) = read_trace(trace.path());
        match (bit / 8, outcome.unwrap_err()) {
            (0..8, Damaged::BadContents(_)) | (8..12, Damaged::UnsupportedVersion(_)) => {}
            (byte, Damaged::BadChecksum { offset }) => assert!(offset <= byte),
            unexpected => panic!("{unexpected:?}"),
        }
        assert!(events.starts_with(&read) && read.len() >= readable);
        readable = read.len();
        flip(&file, bit);
    }
    assert!(readable > 0);
}

#[test]
fn absurd_sizes_are_refused() {
    let trace = write_trace(|_| {});
    let offset = size_of::<Preamble>() as u64;
    for (compressed_length, length) in [(u32::MAX, 1), (1, MAX_CHUNK as u32 + 1), (1, 0)] {
        let frame = ChunkFrame::new(offset, compressed_length, length, 0);
        edit(trace.path().join(EVENTS)).write_all_at(frame.as_bytes(), offset).unwrap();
        assert!(matches!(read_trace(trace.path()).1, Err(Damaged::BadContents(_))));
    }
}

#[test]
fn a_longer_header_is_accepted_and_nonsense_after_it_is_not() {
    let trace = write_trace(|_| {});
    let path = trace.path().join(EVENTS);
    let mut header = Chunk::read_first(&edit(&path)).unwrap().contents;
    header.extend(b"a field from a later release");
    let mut rng = Rng::with_seed(8);
    for _ in 0..500 {
        fs::write(&path, Preamble::CURRENT.as_bytes()).unwrap();
        let mut chunks = ChunkWriter::new(edit(&path), size_of::<Preamble>() as u64, 1).unwrap();
        chunks.append(&header).unwrap();
        let mut nonsense = random_bytes(&mut rng, 200);
        nonsense[0] = rng.u8(..24);
        chunks.append(&nonsense).unwrap();
        assert!(Trace::open(trace.path()).is_ok());
        let (read, outcome) = read_trace(trace.path());
        let ended = |last: &Encoded| matches!(postcard::from_bytes(last), Ok(Event::End { .. }));
        assert_eq!(outcome.is_ok(), read.last().is_some_and(ended));
    }
}

#[test]
fn objects_come_back_as_stored() {
    let mut rng = Rng::with_seed(9);
    let mut originals = Vec::new();
    let trace = write_trace(|writer| {
        for id in 0..40 {
            let mut bytes = Vec::new();
            for _ in 0..rng.u8(..6) {
                let length = rng.usize(..200_000) >> rng.u32(..10);
                bytes.extend(if rng.bool() {
                    random_bytes(&mut rng, length)
                } else {
                    vec![0; length]
                });
            }
            let size = bytes.len() as u64;
            writer.store(ObjectId(id), file_with(size, &[(0, &bytes)]), size, 0..size);
            originals.push(bytes);
        }
    });
    for (id, original) in (0..).zip(originals) {
        let copy = copy_of(&trace, id).unwrap();
        let mut bytes = vec![0; copy.metadata().unwrap().len() as usize];
        copy.read_exact_at(&mut bytes, 0).unwrap();
        assert!(bytes == original, "object {id}");
    }
    assert!(copy_of(&trace, 40).unwrap_err().is::<Damaged>());
}

#[test]
fn holes_stay_holes_and_equal_contents_are_stored_once() {
    const SIZE: u64 = 1 << 40;
    let middle: (u64, &[u8]) = (SIZE / 2 + 5, b"middle");
    let trace = write_trace(|writer| {
        writer.store(ObjectId(1), file_with(SIZE, &[middle]), SIZE, 0..SIZE);
        writer.store(ObjectId(2), file_with(SIZE, &[middle, (4096, &[0; 9000])]), SIZE, 0..SIZE);
        writer.store(ObjectId(3), file_with(SIZE, &[(middle.0 + 4096, middle.1)]), SIZE, 0..SIZE);
    });
    assert_eq!(stored_files(&trace).len(), 2);
    let copy = copy_of(&trace, 2).unwrap();
    let mut bytes = [0; 6];
    copy.read_exact_at(&mut bytes, middle.0).unwrap();
    assert_eq!(bytes, middle.1);
    assert_eq!(copy.metadata().unwrap().len(), SIZE);
    assert!(copy.metadata().unwrap().blocks() < 1000);
}

#[test]
fn every_flipped_bit_of_an_object_or_its_index_entry_is_noticed() {
    let trace = write_trace(|writer| {
        drop(writer.store(ObjectId(0), file_with(9, &[(2, b"data")]), 9, 0..9))
    });
    for file in [edit(trace.path().join(INDEX)), edit(&stored_files(&trace)[0])] {
        for bit in 0..8 * file.metadata().unwrap().len() {
            flip(&file, bit);
            assert!(copy_of(&trace, 0).unwrap_err().is::<Damaged>());
            flip(&file, bit);
        }
    }
    copy_of(&trace, 0).unwrap();
}

#[test]
fn a_failure_keeps_what_came_before_it_and_drops_the_rest() {
    let directory = tempdir().unwrap();
    let mut writer = TraceWriter::create(directory.path(), &[], Settings::default()).unwrap();
    writer.append(&Event::Clock(1));
    writer.flush();
    let unreadable = File::create(directory.path().join("write-only")).unwrap();
    unreadable.write_all_at(b"data", 0).unwrap();
    let copy = writer.store(ObjectId(1), unreadable, 4, 0..4);
    while !copy.is_done() {
        std::thread::yield_now();
    }
    assert!(writer.failure().is_some());
    for _ in 0..100 {
        writer.append(&Event::Clock(2));
        writer.flush();
    }
    let why = writer.finish().unwrap_err().to_string();
    let expected = [Event::Clock(1), Event::End { early: Some(&why) }];
    let expected = expected.iter().map(|event| postcard::to_stdvec(event).unwrap()).collect();
    assert_eq!(read_trace(directory.path()), (expected, Ok(())));
}

#[test]
fn files_are_private() {
    let trace = write_trace(|writer| drop(writer.store(ObjectId(1), file_with(1, &[]), 1, 0..1)));
    for entry in fs::read_dir(&trace).unwrap() {
        assert_eq!(entry.unwrap().metadata().unwrap().mode() & 0o777, 0o600);
    }
}

/// Every event and every copy, or the first error.
fn read_everything(path: &Path) -> Result<Vec<Vec<u8>>> {
    let (trace, mut all) = (Trace::open(path)?, Vec::new());
    let mut cursor = trace.cursor();
    while let Some(entry) = cursor.read()? {
        all.push(entry.encoded().to_vec());
        if let Event::Object { id, .. } = entry.event() {
            trace.read_object(id, |offset, data| {
                all.push([offset.as_bytes(), data].concat());
                Ok(())
            })?;
        }
    }
    all.extend(trace.time_zone()?);
    Ok(all)
}

/// A trace with a few sparse objects, some of them equal, and its packed form.
fn packed_trace(seed: u64) -> (TempDir, tempfile::NamedTempFile) {
    let mut rng = Rng::with_seed(seed);
    let trace = write_trace(|writer| {
        for id in (1..=rng.u32(3..7)).map(|id| ObjectId(2 * id)) {
            let (size, data) = (1 << 30, [rng.u8(..3); 9]);
            writer.store(id, file_with(size, &[(4090, &data), (size / 2, &data)]), size, 0..size);
            writer.append(&Event::Object { id, size, stored: true, path: Bytes(b"name") });
            writer.flush();
        }
    });
    let packed = tempfile::NamedTempFile::new().unwrap();
    let opened = Trace::open(trace.path()).unwrap();
    let packer = Packer::new(&opened).unwrap();
    packer.write(packed.as_file()).unwrap();
    assert!(packer.is_whole());
    (trace, packed)
}

#[test]
fn a_packed_trace_holds_what_the_directory_did() {
    for seed in 0..10 {
        let (trace, packed) = packed_trace(seed);
        let [before, after] = [trace.path(), packed.path()].map(|it| read_everything(it).unwrap());
        assert!(before == after, "seed {seed}");
    }
}

#[test]
fn every_flipped_bit_and_truncation_of_a_packed_trace_is_damage() {
    let (_, packed) = packed_trace(1);
    let (file, mut rng) = (packed.as_file(), Rng::with_seed(2));
    let is_damaged = || read_everything(packed.path()).unwrap_err().is::<Damaged>();
    let length = file.metadata().unwrap().len();
    for bit in (0..length).map(|byte| 8 * byte + rng.u64(..8)) {
        flip(file, bit);
        assert!(is_damaged(), "bit {bit}");
        flip(file, bit);
    }
    for length in (1..length).rev() {
        file.set_len(length).unwrap();
        assert!(is_damaged(), "length {length}");
    }
}
