//! The events file: a preamble, then checksummed and compressed chunks.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use trace_format::framing::{ChunkFrame, MAX_CHUNK, Preamble, VERSION};
use twox_hash::XxHash3_64;
use zerocopy::{FromZeros, IntoBytes};
use zstd::zstd_safe::CParameter;

use super::Damaged;
use super::files::read_up_to;
use super::writer::CHUNK_TARGET;

const FRAME_SIZE: u64 = size_of::<ChunkFrame>() as u64;
const SKIMMING_LEVEL: i32 = -64;
const SKIMMED_CHUNKS: u32 = 15;

pub struct ChunkWriter {
    pub file: File,
    /// The offset that the file's first byte has for its chunks, which is not zero in a segment.
    origin: u64,
    length: u64,
    compressor: zstd::bulk::Compressor<'static>,
    compressed: Vec<u8>,
    level: i32,
    /// How many more chunks are only skimmed, since one has hardly shrunk.
    skimming: u32,
}

impl ChunkWriter {
    /// The first chunk will start at `offset`.
    pub fn new(file: File, offset: u64, compression_level: i32) -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(compression_level)?;
        if compression_level == 1 {
            // Fewer matches, from a table that fits the first cache, save up to a third of the time.
            compressor.set_parameter(CParameter::MinMatch(7))?;
            compressor.set_parameter(CParameter::HashLog(12))?;
        }
        Ok(Self {
            file,
            origin: 0,
            length: offset,
            compressor,
            compressed: Vec::new(),
            level: compression_level,
            skimming: 0,
        })
    }

    /// Writes the next chunks to `file`, which is empty, and returns the old file.
    pub fn go_on_in(&mut self, file: File) -> File {
        (self.origin, self.length) = (self.offset(), 0);
        std::mem::replace(&mut self.file, file)
    }

    /// Of the next chunk.
    pub fn offset(&self) -> u64 {
        self.origin + self.length
    }

    pub fn append(&mut self, contents: &[u8]) -> io::Result<()> {
        self.append_if(contents, |_, _| Ok(()))
    }

    /// The next chunk takes the place of this one.
    pub fn append_provisionally(&mut self, contents: &[u8]) -> io::Result<()> {
        let length = self.length;
        self.append(contents).map(|()| self.length = length)
    }

    /// `admit` learns first how long the file would become. After a failure, the next chunk
    /// takes the place of this one.
    pub fn append_if(
        &mut self,
        contents: &[u8],
        admit: impl FnOnce(&File, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        if contents.len() > MAX_CHUNK {
            return Err(io::Error::other("an event is too large for a chunk"));
        }
        self.compressed.clear();
        self.compressed.reserve(zstd::zstd_safe::compress_bound(contents.len()));
        let compressed_length =
            self.compressor.compress_to_buffer(contents, &mut self.compressed)?;
        self.choose_level(contents.len(), compressed_length)?;
        let checksum = XxHash3_64::oneshot(&self.compressed);
        let frame = ChunkFrame::new(
            self.offset(),
            compressed_length as u32,
            contents.len() as u32,
            checksum,
        );
        let end = self.length + FRAME_SIZE + compressed_length as u64;
        admit(&self.file, end)?;
        self.file.write_all_at(frame.as_bytes(), self.length)?;
        self.file.write_all_at(&self.compressed, self.length + FRAME_SIZE)?;
        self.length = end;
        Ok(())
    }

    /// Data that is encrypted or compressed already would keep the writer from keeping up, for nothing.
    fn choose_level(&mut self, length: usize, compressed: usize) -> io::Result<()> {
        let has_shrunk = compressed < length / 8 * 7 || length < CHUNK_TARGET;
        self.skimming = match self.skimming {
            _ if has_shrunk || self.level != 1 => 0,
            0 => SKIMMED_CHUNKS,
            left => left - 1,
        };
        let level = if self.skimming == 0 { self.level } else { SKIMMING_LEVEL };
        self.compressor.set_parameter(CParameter::CompressionLevel(level))
    }

    /// Appends bytes that are not chunks of this file's own.
    pub fn append_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.length).map(|()| self.length += bytes.len() as u64)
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
        check_preamble(file, Preamble::CURRENT)?;
        Self::read(file, size_of::<Preamble>() as u64)
    }

    pub fn read(file: &File, offset: u64) -> Result<Self> {
        Self::read_from(file, offset, offset)
    }

    /// For a chunk that lies at `place` in the file, and was written at `offset`.
    pub fn read_from(file: &File, place: u64, offset: u64) -> Result<Self> {
        let bad = |what| Damaged::BadContents(format!("the chunk at byte {offset} {what}"));
        let mut frame = ChunkFrame::new_zeroed();
        read_whole(file, frame.as_mut_bytes(), place)?;
        ensure!(frame.is_intact_at(offset), Damaged::BadChecksum { offset });
        ensure!(frame.is_within_limits(), bad("claims an impossible size"));

        let mut compressed = vec![0; frame.compressed_length.get() as usize];
        read_whole(file, &mut compressed, place + FRAME_SIZE)?;
        ensure!(
            frame.checksum == XxHash3_64::oneshot(&compressed),
            Damaged::BadChecksum { offset }
        );

        let length = frame.length.get() as usize;
        let contents = zstd::bulk::decompress(&compressed, length)
            .ok()
            .filter(|contents| contents.len() == length)
            .ok_or_else(|| bad("does not decompress to its stated size"))?;
        Ok(Self {
            offset,
            end: offset.saturating_add(FRAME_SIZE + compressed.len() as u64),
            contents,
        })
    }

    /// What a cursor holds before it has read the chunk at `offset`.
    pub fn before(offset: u64) -> Self {
        Self { offset, end: offset, contents: Vec::new() }
    }
}

pub fn check_preamble(file: &File, expected: Preamble) -> Result<()> {
    let mut preamble = Preamble::new_zeroed();
    read_whole(file, preamble.as_mut_bytes(), 0)?;
    ensure!(
        preamble.magic == expected.magic,
        Damaged::BadContents("it does not start with Backspin's magic".into())
    );
    let version = preamble.version.get();
    ensure!((1..=VERSION).contains(&version), Damaged::UnsupportedVersion(version));
    Ok(())
}

pub fn read_whole(file: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
    ensure!(offset < 1 << 62, Damaged::BadContents("it names an impossible offset".into()));
    let count = read_up_to(file, buffer, offset).context("cannot read the trace")?;
    ensure!(count == buffer.len(), Damaged::CutShort { offset: offset + count as u64 });
    Ok(())
}
