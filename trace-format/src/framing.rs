//! The fixed-size structures in a trace's files. Every number is little-endian.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{ObjectId, digest_bytes, digest_words};

pub const VERSION: u32 = 2;

/// The most that a chunk holds once it is decompressed.
pub const MAX_CHUNK: usize = 4 << 20;
/// Compression makes random data grow, by less than one part in a hundred.
const MAX_COMPRESSED_CHUNK: usize = MAX_CHUNK + MAX_CHUNK / 64;

/// No address space could map a larger object.
pub const MAX_OBJECT: u64 = 1 << 56;

/// The start of the events file, or of a packed trace. It is the same in every version of the format.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Preamble {
    pub magic: [u8; 8],
    pub version: U32,
}

impl Preamble {
    pub const CURRENT: Self = Self { magic: *b"BACKSPIN", version: U32::new(VERSION) };
    pub const PACKED: Self = Self { magic: *b"BACKPACK", ..Self::CURRENT };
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

    pub fn id(&self) -> ObjectId {
        ObjectId(self.id.get())
    }

    pub fn is_intact_for(&self, id: ObjectId) -> bool {
        self.as_bytes() == Self::new(id, self.size.get(), self.address).as_bytes()
    }
}

/// What follows the preamble of a packed trace.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PackedTable {
    /// How many [`PackedEntry`]s follow, in order of id.
    pub objects: U32,
    /// Where the header's chunk starts. The chunks of events follow it.
    pub header: U64,
    check: U32,
}

impl PackedTable {
    pub fn new(objects: u32, header: u64) -> Self {
        let check = digest_words(&[objects.into(), header]);
        Self { objects: objects.into(), header: header.into(), check: check.into() }
    }

    pub fn is_intact(&self) -> bool {
        self.check == Self::new(self.objects.get(), self.header.get()).check
    }
}

/// Says where in a packed trace an object's first contents are.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PackedEntry {
    pub object: IndexEntry,
    /// Where its first chunk starts. Each holds an offset in the object, then the data there.
    pub offset: U64,
    /// How much data its chunks hold in all.
    pub data_length: U64,
    check: U32,
}

impl PackedEntry {
    pub fn new(object: IndexEntry, offset: u64, data_length: u64) -> Self {
        let (offset, data_length) = (offset.into(), data_length.into());
        let mut entry = Self { object, offset, data_length, check: U32::ZERO };
        entry.check = digest_bytes(entry.as_bytes()).into();
        entry
    }

    pub fn is_intact(&self) -> bool {
        self.check == Self::new(self.object, self.offset.get(), self.data_length.get()).check
    }
}
