//! A set of offsets or addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each range, by its start. No two of them touch.
#[derive(Clone, Default)]
pub struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Range<u64>> + Clone {
        self.0.iter().map(|(start, end)| *start..*end)
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.last_before(range.end).is_some_and(|it| it.end > range.start && !range.is_empty())
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        while let Some(old) =
            self.last_before(range.end.saturating_add(1)).filter(|it| it.end >= range.start)
        {
            self.0.remove(&old.start);
            range = range.start.min(old.start)..range.end.max(old.end);
        }
        self.0.insert(range.start, range.end);
    }

    /// Returns the parts of `range` that were in the set, in order.
    pub fn remove(&mut self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut removed = Vec::new();
        while let Some(old) = self.last_before(range.end).filter(|_| self.overlaps(&range)) {
            self.0.remove(&old.start);
            for rest in [old.start..range.start, range.end..old.end] {
                self.0.extend((!rest.is_empty()).then_some((rest.start, rest.end)));
            }
            removed.push(old.start.max(range.start)..old.end.min(range.end));
        }
        removed.reverse();
        removed
    }

    /// Fills the smallest gaps, until there are no more than `count` ranges.
    pub fn coarsen(&mut self, count: usize) {
        while self.0.len() > count {
            let gaps = self.iter().zip(self.iter().skip(1)).map(|(low, high)| low.end..high.start);
            let Some(gap) = gaps.min_by_key(|gap| gap.end - gap.start) else { return };
            self.insert(gap);
        }
    }

    fn last_before(&self, end: u64) -> Option<Range<u64>> {
        self.0.range(..end).next_back().map(|(start, end)| *start..*end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bits(ranges: impl IntoIterator<Item = Range<u64>>) -> u64 {
        ranges.into_iter().flatten().map(|bit| 1 << bit).sum()
    }

    #[test]
    fn it_agrees_with_a_set_of_bits() {
        let (mut rng, mut set, mut model) = (fastrand::Rng::with_seed(1), Ranges::default(), 0);
        for _ in 0..3000 {
            let start = rng.u64(..56);
            let range = start..start + rng.u64(..8);
            let mask = bits([range.clone()]);
            assert_eq!(set.overlaps(&range), model & mask != 0);
            if rng.bool() {
                set.insert(range);
                model |= mask;
            } else {
                assert_eq!(bits(set.remove(range)), model & mask);
                model &= !mask;
            }
            let runs = (model & !(model << 1)).count_ones() as usize;
            assert_eq!((bits(set.iter()), set.iter().len()), (model, runs));
            let mut coarse = set.clone();
            coarse.coarsen(3);
            assert_eq!((bits(coarse.iter()) & model, coarse.iter().len()), (model, runs.min(3)));
        }
    }
}
