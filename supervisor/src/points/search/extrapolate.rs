//! Works out what a counter that no witness covers holds at the point.
//!
//! The trace has only its page's hash, which takes hundreds of cycles to test in each lap. Two laps in
//! a row show which words change, and by how much. A page's hash is a sum over its pairs of words, so
//! the hash of each later lap takes only a multiplication or two to predict. If one equals the recorded
//! hash, the words are known, and testing them takes a cycle.

use trace_format::Addr;
use trace_format::page_hash::{page_hash, pair_hash};

use crate::executor::{Place, Test};

const MOST_PAIRS: usize = 8;

/// Tests that the page passes when it has `hash`, if that is within `laps` of `now`.
pub fn counters(page: Addr, [before, now]: [&[u8]; 2], hash: u64, laps: u64) -> Option<Vec<Test>> {
    let pair = |bytes: &[u8], index: usize| {
        [0, 1].map(|half| u64::from_le_bytes(bytes.as_chunks().0[2 * index + half]))
    };
    let mut changing: Vec<_> = (0..now.len() / 16)
        .map(|index| (index, pair(now, index), pair(before, index)))
        .filter(|(_, now, before)| now != before)
        .map(|(index, now, before)| (index, now, [0, 1].map(|at| now[at].wrapping_sub(before[at]))))
        .collect();
    if changing.is_empty() || changing.len() > MOST_PAIRS {
        return None;
    }
    let sum = |pairs: &[(usize, [u64; 2], [u64; 2])]| {
        pairs
            .iter()
            .fold(0u64, |sum, (index, words, _)| sum.wrapping_add(pair_hash(*index, *words)))
    };
    let wanted = hash.wrapping_sub(page_hash(now)).wrapping_add(sum(&changing));
    (0..laps / changing.len() as u64).find(|_| {
        for (_, words, steps) in &mut changing {
            *words = [words[0].wrapping_add(steps[0]), words[1].wrapping_add(steps[1])];
        }
        sum(&changing) == wanted
    })?;
    let tests = changing.into_iter().flat_map(|(index, words, steps)| {
        let place = move |at: usize| Place::Word(page + (16 * index + 8 * at) as u64);
        let halves = (0..2).filter(move |at| steps[*at] != 0);
        halves.map(move |at| Test { place: place(at), value: words[at] })
    });
    Some(tests.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_only_what_changes_by_the_same_step_in_each_lap() {
        let lap = |up: u64, down: u64| {
            let mut page = vec![7; 4096];
            page[72..80].copy_from_slice(&up.to_le_bytes());
            page[4000..4008].copy_from_slice(&(1_000_000 - 3 * down).to_le_bytes());
            page
        };
        let laps = [&lap(4, 4)[..], &lap(5, 5)];
        let word = |offset: u64, value| Test { place: Place::Word(Addr(0x1000 + offset)), value };
        let found = counters(Addr(0x1000), laps, page_hash(&lap(900, 900)), 10_000);
        assert_eq!(found, Some(vec![word(72, 900), word(4000, 997_300)]));
        assert_eq!(counters(Addr(0x1000), laps, page_hash(&lap(900, 901)), 10_000), None);
    }
}
