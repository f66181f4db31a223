//! The hashes of pages, as a trace holds them.

use trace_format::page_hash::page_hash;
use trace_format::{Event, MAX_PAYLOAD, PAGE_SIZE, Pairs};
use zerocopy::IntoBytes;

use super::pages::PAGES_AT_ONCE;

/// A page's address and its hash.
pub type Hashed = [u64; 2];

/// Gives each run of neighbouring pages one hash. The low bits of its address hold the number of
/// pages, less one.
pub fn as_runs(pages: &[Hashed]) -> Vec<Hashed> {
    let neighbours = pages.chunk_by(|page, next| page[0] + PAGE_SIZE == next[0]);
    let runs = neighbours.flat_map(|pages| pages.chunks(PAGES_AT_ONCE));
    runs.map(|run| [run[0][0] + run.len() as u64 - 1, run_hash(run)]).collect()
}

pub fn emit(hashes: &[Hashed], emit: &mut dyn FnMut(&Event)) {
    for some in hashes.chunks(MAX_PAYLOAD / size_of::<Hashed>()) {
        emit(&Event::PageHashes(Pairs::new(some)));
    }
}

pub fn run_hash(run: &[Hashed]) -> u64 {
    match run {
        [[_, hash]] => *hash,
        _ => page_hash(run.as_bytes()),
    }
}
