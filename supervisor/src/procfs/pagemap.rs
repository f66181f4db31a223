//! `/proc/PID/pagemap`, which tells the state of each page without touching it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use linux_raw_sys::general::{PAGE_IS_FILE, PAGE_IS_PRESENT, PAGE_IS_SWAPPED};
use trace_format::{Addr, PAGE_SIZE, Span};
use zerocopy::IntoBytes;

use super::dir::ProcDir;
use super::maps::{self, Mapping};
use crate::sys::pagemap::{self, Query};

/// Bits of an entry.
const PRESENT_OR_SWAPPED: u64 = 3 << 62;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

pub struct Pagemap(pub File);

impl Pagemap {
    pub fn open(task: impl Into<ProcDir>) -> io::Result<Self> {
        File::open(task.into().path("pagemap")).map(Self)
    }

    pub fn is_shared_by_fork(&self, page: Addr) -> bool {
        let mut entry = 0u64;
        self.read_entries(page, std::slice::from_mut(&mut entry)).is_ok()
            && entry & PRESENT_OR_SWAPPED != 0
            && entry & (FILE_OR_SHARED | EXCLUSIVE) == 0
    }

    /// Whether all of it is in memory that no other process shares.
    pub fn is_exclusive(&self, pages: Span) -> bool {
        let mut entries = vec![0u64; (pages.length / PAGE_SIZE) as usize];
        self.read_entries(pages.start, &mut entries).is_ok()
            && entries.iter().all(|entry| entry & EXCLUSIVE != 0)
    }

    fn read_entries(&self, first: Addr, entries: &mut [u64]) -> io::Result<()> {
        self.0.read_exact_at(entries.as_mut_bytes(), first.0 / PAGE_SIZE * 8)
    }

    /// Pages that are in memory or in swap, less those that a private mapping still shares with
    /// its file.
    pub fn query(mapping: &Mapping) -> Query {
        let none_of = if is_private_view(mapping) { PAGE_IS_FILE } else { 0 };
        Query { any_of: PAGE_IS_PRESENT | PAGE_IS_SWAPPED, none_of, ..Query::default() }
    }

    /// Appends the pages of [`Self::query`] to `found`.
    pub fn resident(&self, mapping: &Mapping, found: &mut Vec<Span>) -> io::Result<()> {
        let before = found.len();
        pagemap::scan(&self.0, mapping.range, Self::query(mapping), found).or_else(|_| {
            found.truncate(before);
            self.resident_by_entries(mapping, found)
        })
    }

    /// The pages within `ranges` that are in memory or in swap, and that no file backs.
    pub fn own_pages(&self, task: impl Into<ProcDir>, ranges: &[Span]) -> io::Result<Vec<Span>> {
        let (any_of, mut found) = (PAGE_IS_PRESENT | PAGE_IS_SWAPPED, Vec::new());
        let query = Query { any_of, none_of: PAGE_IS_FILE, ..Query::default() };
        if ranges.iter().all(|range| pagemap::scan(&self.0, *range, query, &mut found).is_ok()) {
            return Ok(found);
        }
        // Reading entries takes long for the vast mappings that programs reserve and never touch.
        found.clear();
        for (mapping, details) in maps::read_in_detail(task)? {
            let first = ranges.partition_point(|range| range.end() <= mapping.range.start);
            let parts = ranges[first..].iter().map_while(|range| range.intersection(mapping.range));
            for range in parts.filter(|_| details.has_own_pages || details.is_partly_swapped) {
                self.resident_by_entries(&Mapping { range, ..mapping.clone() }, &mut found)?;
            }
        }
        Ok(found)
    }

    /// Like [`Self::resident`], for kernels before 6.7, at a cost that grows with the mapping's size.
    pub fn resident_by_entries(&self, mapping: &Mapping, found: &mut Vec<Span>) -> io::Result<()> {
        let excluded = if is_private_view(mapping) { FILE_OR_SHARED } else { 0 };
        let mut entries = vec![0u64; (mapping.range.length / PAGE_SIZE).min(1 << 14) as usize];
        let mut page = mapping.range.start;
        while page < mapping.range.end() {
            let count = entries.len().min(((mapping.range.end() - page) / PAGE_SIZE) as usize);
            self.read_entries(page, &mut entries[..count])?;
            for entry in &entries[..count] {
                if entry & PRESENT_OR_SWAPPED != 0 && entry & excluded == 0 {
                    match found.last_mut() {
                        Some(last) if last.end() == page => last.length += PAGE_SIZE,
                        _ => found.push(Span { start: page, length: PAGE_SIZE }),
                    }
                }
                page = page + PAGE_SIZE;
            }
        }
        Ok(())
    }
}

fn is_private_view(mapping: &Mapping) -> bool {
    !mapping.shared && mapping.inode != 0
}
