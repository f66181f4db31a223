//! Ranges of addresses on which the supervisor wants to see calls, which the fast path then declines.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use trace_format::{Addr, Span};

/// Each range's start and end. The first with no end closes the list, and the last stands for all
/// that do not fit.
#[repr(C)]
pub struct SpanList([[AtomicU64; 2]; Self::CAPACITY]);

impl SpanList {
    pub const CAPACITY: usize = 64;

    #[inline]
    pub fn overlaps(&self, range: Span) -> bool {
        let all = self
            .0
            .iter()
            .map(|[start, end]| Span::between(Addr(start.load(Relaxed)), Addr(end.load(Relaxed))));
        all.take_while(|it| it.length != 0).any(|it| it.overlaps(range))
    }

    /// For an address space that runs no code meanwhile. `ranges` are in order.
    pub fn set(&self, ranges: &[Span]) {
        for (index, [start, end]) in self.0.iter().enumerate().take(ranges.len() + 1) {
            let last = if index == self.0.len() - 1 {
                ranges.iter().skip(index).max_by_key(|it| it.end())
            } else {
                ranges.get(index)
            };
            start.store(ranges.get(index).map_or(0, |it| it.start.0), Relaxed);
            end.store(last.map_or(0, |it| it.end().0), Relaxed);
        }
    }
}
