//! Hashes and copies files in one pass, at no cost for their holes.
//!
//! Pages of zeros are left out of both the hash and the copy, so that the result does not depend on
//! which of them the file system happens to keep as holes.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::files::read_up_to;

const PAGE: usize = trace_format::PAGE_SIZE as usize;
/// Large enough to spread the cost of a syscall, small enough to stay in the CPU's cache.
const BLOCK: usize = 128 << 10;

#[derive(Clone, Copy)]
pub struct Contents {
    pub address: blake3::Hash,
    /// How many bytes lie outside pages of zeros.
    pub data_length: u64,
}

/// Reads the first `size` bytes of `file`, with zeros for any that it lacks, and gives those that
/// matter to `take`, with their offset. This moves the file's own.
pub fn scan(
    file: &File,
    size: u64,
    take: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<Contents> {
    scan_part(file, size, 0..size, take)
}

/// The same, as if all but `part` were zeros. That starts at a page, and ends at one or at `size`.
pub fn scan_part(
    file: &File,
    size: u64,
    part: Range<u64>,
    mut take: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<Contents> {
    let mut hasher = SparseHasher::default();
    let mut block = vec![0; (part.end - part.start).min(BLOCK as u64) as usize];
    let mut offset = part.start;
    while let Some(start) = next_data(file, offset).filter(|start| *start < part.end) {
        let block = &mut block[..(part.end - start).min(BLOCK as u64) as usize];
        let count = read_up_to(file, block, start)?;
        if count == 0 {
            break;
        }
        block[count..].fill(0);
        for (within, run) in nonzero_runs(block) {
            hasher.update(start + within as u64, run);
            take(start + within as u64, run)?;
        }
        offset = start + BLOCK as u64;
    }
    Ok(hasher.finish(size))
}

pub fn address_of(file: &File, size: u64) -> io::Result<blake3::Hash> {
    Ok(scan(file, size, |_, _| Ok(()))?.address)
}

/// The first page from `offset` on that may hold data.
fn next_data(file: &File, offset: u64) -> Option<u64> {
    match seek(file, SeekFrom::Data(offset)) {
        Ok(data) => Some(offset.max(data - data % PAGE as u64)),
        Err(Errno::NXIO) => None,
        Err(_) => Some(offset),
    }
}

/// The longest runs of pages that are not all zeros, each with its offset.
fn nonzero_runs(block: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let is_zero = |page: &[u8]| page == &[0; PAGE][..page.len()];
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + PAGE * block[end..].chunks(PAGE).position(|page| !is_zero(page))?;
        let pages = block[start..].chunks(PAGE).position(is_zero);
        end = pages.map_or(block.len(), |pages| start + PAGE * pages);
        Some((start, &block[start..end]))
    })
}

/// Hashes data apart from its layout, because BLAKE3 is fast only on long, aligned inputs.
#[derive(Default)]
pub struct SparseHasher {
    data: blake3::Hasher,
    layout: blake3::Hasher,
    end: u64,
}

impl SparseHasher {
    pub fn update(&mut self, offset: u64, run: &[u8]) {
        if offset != self.end {
            self.layout.update(&self.end.to_le_bytes()).update(&offset.to_le_bytes());
        }
        self.data.update(run);
        self.end = offset + run.len() as u64;
    }

    pub fn finish(mut self, size: u64) -> Contents {
        self.layout.update(&size.to_le_bytes()).update(self.data.finalize().as_bytes());
        Contents { address: self.layout.finalize(), data_length: self.data.count() }
    }
}
