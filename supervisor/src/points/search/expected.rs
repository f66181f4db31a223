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

    /// The hashes that memory does not match. It gives up soon after finding `enough`.
    pub(super) fn differing(&self, task: Task, memory: &Memory, enough: usize) -> Vec<Expected> {
        let mut differing = Vec::new();
        let mut found = HashMap::new();
        for some in self.0.chunks(PAGES_AT_ONCE) {
            found.clear();
            let all = some.iter().flat_map(|expected| pages::each_in(expected.pages));
            pages::read(task, memory, all, |page, bytes| {
                found.insert(page, page_hash(bytes));
            });
            differing.extend(some.iter().filter(|expected| {
                let hashed = |page: Addr| Some([page.0, *found.get(&page)?]);
                let run: Option<Vec<_>> = pages::each_in(expected.pages).map(hashed).collect();
                run.is_none_or(|run| run_hash(&run) != expected.hash)
            }));
            if differing.len() >= enough {
                break;
            }
        }
        differing
    }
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
    match &hashes.differing(task, memory, usize::MAX)[..] {
        [] => Ok(()),
        differing => Err(DifferingPages::new(differing)),
    }
}
