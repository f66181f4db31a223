//! The fixed-size structures in a trace's files. Every number is little-endian.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{ObjectId, digest_bytes, digest_words};

pub const MAGIC: [u8; 8] = *b"BACKSPIN";
pub const VERSION: u32 = 1;

/// The most that a chunk holds once it is decompressed.
pub const MAX_CHUNK: usize = 4 << 20;
/// Compression makes random data grow, by less than one part in a hundred.
const MAX_COMPRESSED_CHUNK: usize = MAX_CHUNK + MAX_CHUNK / 64;

/// The start of the events file. It is the same in every version of the format.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Preamble {
    pub magic: [u8; 8],
    pub version: U32,
}

impl Preamble {
    pub const CURRENT: Self = Self { magic: MAGIC, version: U32::new(VERSION) };
}

/// What precedes a chunk's compressed bytes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChunkFrame {
    pub compressed_length: U32,
    pub length: U32,
    /// XXH3-64 of the compressed bytes.
    pub checksum: U64,
    /// Covers the other fields and the frame's place in the file, so that a damaged length is never
    /// acted on, and a chunk that was moved or left out is noticed.
    check: U32,
}

impl ChunkFrame {
    pub fn new(offset: u64, compressed_length: u32, length: u32, checksum: u64) -> Self {
        let check = digest_words(&[offset, compressed_length.into(), length.into(), checksum]);
        Self {
            compressed_length: compressed_length.into(),
            length: length.into(),
            checksum: checksum.into(),
            check: check.into(),
        }
    }

    pub fn is_intact_at(&self, offset: u64) -> bool {
        let (compressed_length, length) = (self.compressed_length.get(), self.length.get());
        self.check == Self::new(offset, compressed_length, length, self.checksum.get()).check
    }

    pub fn is_within_limits(&self) -> bool {
        (1..=MAX_CHUNK).contains(&(self.length.get() as usize))
            && self.compressed_length.get() as usize <= MAX_COMPRESSED_CHUNK
    }
}

/// Says which stored file holds an object's first contents.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IndexEntry {
    id: U32,
    pub size: U64,
    pub address: [u8; 32],
    check: U32,
}

impl IndexEntry {
    /// Where the entry for `id` lies in the index.
    pub fn offset(id: ObjectId) -> u64 {
        u64::from(id.0) * size_of::<Self>() as u64
    }

    pub fn new(id: ObjectId, size: u64, address: [u8; 32]) -> Self {
        let mut entry = Self { id: id.0.into(), size: size.into(), address, check: U32::ZERO };
        entry.check = digest_bytes(entry.as_bytes()).into();
        entry
    }

    pub fn is_intact_for(&self, id: ObjectId) -> bool {
        self.as_bytes() == Self::new(id, self.size.get(), self.address).as_bytes()
    }
}
