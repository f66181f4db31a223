//! The events file: a preamble, then checksummed and compressed chunks.

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use trace_format::framing::{ChunkFrame, MAGIC, MAX_CHUNK, Preamble, VERSION};
use twox_hash::XxHash3_64;
use zerocopy::{FromZeros, IntoBytes};

use super::Damaged;
use super::files::read_up_to;

/// The fastest level that still models its input: the recorder must keep up with the program.
const COMPRESSION_LEVEL: i32 = 1;
const FRAME_SIZE: u64 = size_of::<ChunkFrame>() as u64;

pub struct ChunkWriter {
    file: File,
    length: u64,
    compressor: zstd::bulk::Compressor<'static>,
    compressed: Vec<u8>,
}

impl ChunkWriter {
    pub fn new(mut file: File) -> io::Result<Self> {
        file.write_all(Preamble::CURRENT.as_bytes())?;
        let compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
        Ok(Self { file, length: size_of::<Preamble>() as u64, compressor, compressed: Vec::new() })
    }

    pub fn append(&mut self, contents: &[u8]) -> Result<()> {
        ensure!(contents.len() <= MAX_CHUNK, "an event is too large for a chunk");
        self.compressed.clear();
        self.compressed.reserve(zstd::zstd_safe::compress_bound(contents.len()));
        let compressed_length =
            self.compressor.compress_to_buffer(contents, &mut self.compressed)?;
        let checksum = XxHash3_64::oneshot(&self.compressed);
        let frame =
            ChunkFrame::new(self.length, compressed_length as u32, contents.len() as u32, checksum);
        self.file.write_all(frame.as_bytes())?;
        self.file.write_all(&self.compressed)?;
        self.length += FRAME_SIZE + compressed_length as u64;
        Ok(())
    }

    pub fn length(&self) -> u64 {
        self.length
    }
}

pub struct Chunk {
    /// Where in the file it starts, and where the next one does.
    pub offset: u64,
    pub end: u64,
    pub contents: Vec<u8>,
}

impl Chunk {
    pub fn read_first(file: &File) -> Result<Self> {
        let mut preamble = Preamble::new_zeroed();
        read_whole(file, preamble.as_mut_bytes(), 0)?;
        ensure!(
            preamble.magic == MAGIC,
            Damaged::BadContents("its events file does not start with Backspin's magic".into())
        );
        ensure!(preamble.version == VERSION, Damaged::UnsupportedVersion(preamble.version.get()));
        Self::read(file, size_of::<Preamble>() as u64)
    }

    pub fn read(file: &File, offset: u64) -> Result<Self> {
        let bad = |what| Damaged::BadContents(format!("the chunk at byte {offset} {what}"));
        let mut frame = ChunkFrame::new_zeroed();
        read_whole(file, frame.as_mut_bytes(), offset)?;
        ensure!(frame.is_intact_at(offset), Damaged::BadChecksum { offset });
        ensure!(frame.is_within_limits(), bad("claims an impossible size"));

        let mut compressed = vec![0; frame.compressed_length.get() as usize];
        read_whole(file, &mut compressed, offset + FRAME_SIZE)?;
        ensure!(
            frame.checksum == XxHash3_64::oneshot(&compressed),
            Damaged::BadChecksum { offset }
        );

        let length = frame.length.get() as usize;
        let contents = zstd::bulk::decompress(&compressed, length)
            .ok()
            .filter(|contents| contents.len() == length)
            .ok_or_else(|| bad("does not decompress to its stated size"))?;
        Ok(Self { offset, end: offset + FRAME_SIZE + compressed.len() as u64, contents })
    }
}

fn read_whole(file: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
    let count = read_up_to(file, buffer, offset).context("cannot read the trace's events")?;
    ensure!(count == buffer.len(), Damaged::CutShort { offset: offset + count as u64 });
    Ok(())
}
