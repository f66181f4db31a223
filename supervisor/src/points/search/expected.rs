//! Comparing memory with the hashes in a trace.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use trace_format::page_hash::page_hash;
use trace_format::{Addr, PAGE_SIZE, Pairs, Span};
use zerocopy::IntoBytes;

use crate::points::hashes::run_hash;
use crate::points::pages::{self, PAGES_AT_ONCE};
use crate::tracee::{Memory, Task};

/// A comparison ends once this many pages have differed, or this many chunks after the first.
const ENOUGH_PAGES: usize = 9;
const FURTHER_CHUNKS: usize = 16;

/// What the `PageHashes` events ahead of a `Point` or `Checksum` say. It is cheap to clone.
#[derive(Clone, Default)]
pub struct PageHashes(Arc<Vec<Expected>>);

#[derive(Clone, Copy)]
pub struct Expected {
    pub pages: Span,
    pub hash: u64,
}

impl PageHashes {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn extend(&mut self, pairs: Pairs) {
        Arc::make_mut(&mut self.0).extend(pairs.iter().map(|(address, hash)| {
            let start = address.page_down();
            Expected { pages: Span { start, length: (address - start + 1) * PAGE_SIZE }, hash }
        }));
    }

    /// Puts single pages first, and shuffles them, so that the first few that differ are a fair
    /// sample of what the program has yet to write. Neighbours stay together, to be read together.
    pub(super) fn shuffle(&mut self) {
        Arc::make_mut(&mut self.0).sort_by_cached_key(|Expected { pages, .. }| {
            let neighbourhood = pages.start.0 / PAGE_SIZE / PAGES_AT_ONCE as u64;
            (pages.length > PAGE_SIZE, page_hash([neighbourhood; 2].as_bytes()))
        });
    }

    /// Some hashes that memory does not match, if there are any. The cost of finding the first is
    /// shared between the calls of one search, so that a large heap is read through about once.
    pub(super) fn some_differing(
        &self,
        task: Task,
        memory: &Memory,
        sweep: &mut Sweep,
    ) -> Vec<Expected> {
        sweep.suspects = differing(task, memory, &sweep.suspects);
        if !sweep.suspects.is_empty() {
            return sweep.suspects.clone();
        }
        let (chunks, mut further) = (self.0.len().div_ceil(PAGES_AT_ONCE), 0);
        for _ in 0..chunks {
            let some = self.0.chunks(PAGES_AT_ONCE).nth(sweep.next % chunks).unwrap_or_default();
            sweep.suspects.extend(differing(task, memory, some));
            sweep.next += 1;
            further += usize::from(!sweep.suspects.is_empty());
            if sweep.suspects.len() >= ENOUGH_PAGES || further > FURTHER_CHUNKS {
                break;
            }
        }
        sweep.suspects.truncate(ENOUGH_PAGES);
        sweep.suspects.clone()
    }
}

/// How far one search has got through the hashes, and those that differed at its last look.
#[derive(Clone, Default)]
pub struct Sweep {
    next: usize,
    suspects: Vec<Expected>,
}

fn differing(task: Task, memory: &Memory, some: &[Expected]) -> Vec<Expected> {
    let mut found = HashMap::new();
    let all = some.iter().flat_map(|expected| pages::each_in(expected.pages));
    pages::read(Some(task), memory, all, |page, bytes| {
        found.insert(page, page_hash(bytes));
    });
    let differs = |expected: &Expected| {
        let hashed = |page: Addr| Some([page.0, *found.get(&page)?]);
        let run: Option<Vec<_>> = pages::each_in(expected.pages).map(hashed).collect();
        run.is_none_or(|run| run_hash(&run) != expected.hash)
    };
    some.iter().copied().filter(differs).collect()
}

/// Memory that is not as it was in the recording.
#[derive(Clone, Debug, thiserror::Error)]
pub struct DifferingPages(pub Vec<Span>);

impl DifferingPages {
    pub(super) fn new(differing: &[Expected]) -> Self {
        let mut spans: Vec<Span> = differing.iter().map(|expected| expected.pages).collect();
        spans.sort_by_key(|span| span.start);
        Self(spans)
    }
}

impl fmt::Display for DifferingPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMED: usize = 8;
        f.write_str("memory differs in")?;
        for (index, span) in self.0.iter().take(NAMED).enumerate() {
            f.write_str(if index == 0 { " " } else { ", " })?;
            match span.length {
                PAGE_SIZE => write!(f, "page {}", span.start)?,
                _ => write!(f, "pages {}-{}", span.start, span.end())?,
            }
        }
        if self.0.len() > NAMED {
            f.write_str(" and more")?;
        }
        Ok(())
    }
}

/// Checks a `Checksum` event.
pub fn verify_checksum(
    task: Task,
    memory: &Memory,
    hashes: &PageHashes,
) -> Result<(), DifferingPages> {
    let chunks = hashes.0.chunks(PAGES_AT_ONCE);
    match &chunks.flat_map(|some| differing(task, memory, some)).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        differing => Err(DifferingPages::new(differing)),
    }
}
