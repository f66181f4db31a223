//! Shows a process as the program knows itself, with no patch and none of `rrpage`'s memory.

use rrpage::layout::RESERVED;
use trace_format::{Addr, ObjectId, Span, ThreadId};

use crate::procfs::maps;
use crate::replay::{AddressSpace, Objects};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadInfo {
    pub id: ThreadId,
    /// The id that it had in the recording.
    pub tid: i32,
    pub name: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessInfo {
    /// The id that it had in the recording.
    pub pid: i32,
    /// The recorded path of its present program.
    pub path: Vec<u8>,
}

/// A piece of the program's address space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Span,
    /// `PROT_*` bits.
    pub protection: u32,
    pub offset: u64,
    /// The object that it maps, if the trace holds that object's first contents.
    pub object: Option<ObjectId>,
    /// That object's recorded path, or nothing.
    pub path: Vec<u8>,
}

pub fn read_memory(space: &AddressSpace, address: Addr, buffer: &mut [u8]) -> usize {
    if RESERVED.contains(address) {
        return 0;
    }
    let length = buffer.len().min((RESERVED.start - address) as usize);
    let length = space.host_to_read().memory().peek(address, &mut buffer[..length]);
    space.patches().hide_all(address, &mut buffer[..length]);
    length
}

pub fn mappings(space: &AddressSpace, objects: &Objects) -> Vec<Mapping> {
    let describe = |maps::Mapping { range, protection, offset, name, .. }| {
        let object = objects.stored_as(&name);
        let path = object.and_then(|object| objects.path(object)).unwrap_or_default().to_vec();
        Mapping { range, protection, offset, object, path }
    };
    let all = maps::read(space.host_to_read().task()).into_iter().flatten();
    all.filter(|mapping| !mapping.range.overlaps(RESERVED)).map(describe).collect()
}

/// Looks up one of the `AT_*` keys in an auxiliary vector.
pub fn auxiliary_value(auxv: &[u8], key: u32) -> Option<u64> {
    let mut entries = auxv.as_chunks::<16>().0.iter().map(|entry| u128::from_le_bytes(*entry));
    entries.find(|entry| *entry as u64 == u64::from(key)).map(|entry| (entry >> 64) as u64)
}
