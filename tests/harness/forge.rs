//! Changes what an events file says, and seals it again so that no checksum can tell.

use trace_format::framing::{ChunkFrame, MAX_CHUNK, Preamble};
use trace_format::{Event, Header};
use twox_hash::XxHash3_64;
use zerocopy::{FromBytes, IntoBytes};

/// `change` gets each chunk's number and contents. The header is number 0.
pub fn chunks(file: &mut Vec<u8>, change: impl FnMut(usize, &mut Vec<u8>)) {
    chunks_from(size_of::<Preamble>(), file, change)
}

/// The same for any file whose chunks start at `start`, such as a snapshot.
pub fn chunks_from(start: usize, file: &mut Vec<u8>, mut change: impl FnMut(usize, &mut Vec<u8>)) {
    let chunks = file.split_off(start);
    let (mut rest, mut number) = (&chunks[..], 0);
    while let Ok((frame, after)) = ChunkFrame::read_from_prefix(rest) {
        let compressed;
        (compressed, rest) = after.split_at(frame.compressed_length.get() as usize);
        let mut contents = zstd::bulk::decompress(compressed, MAX_CHUNK).unwrap();
        change(number, &mut contents);
        number += 1;
        let compressed = zstd::bulk::compress(&contents, 1).unwrap();
        let (stored, length) = (compressed.len() as u32, contents.len() as u32);
        let checksum = XxHash3_64::oneshot(&compressed);
        file.extend(ChunkFrame::new(file.len() as u64, stored, length, checksum).as_bytes());
        file.extend(compressed);
    }
}

pub fn header(file: &mut Vec<u8>, mut change: impl FnMut(&mut Header)) {
    chunks(file, |number, contents| {
        if number == 0 {
            let mut header = postcard::from_bytes(contents).unwrap();
            change(&mut header);
            *contents = postcard::to_stdvec(&header).unwrap();
        }
    });
}

pub fn events(file: &mut Vec<u8>, mut change: impl FnMut(&mut Event)) {
    // A snapshot has no preamble, and its first chunk is a landmark.
    let start = if file.starts_with(&Preamble::CURRENT.magic) { size_of::<Preamble>() } else { 0 };
    chunks_from(start, file, |number, contents| {
        if number > 0 {
            let (mut encoded, mut changed) = (&contents[..], Vec::new());
            while !encoded.is_empty() {
                let mut event;
                (event, encoded) = postcard::take_from_bytes(encoded).unwrap();
                change(&mut event);
                postcard::to_io(&event, &mut changed).unwrap();
            }
            *contents = changed;
        }
    });
}
