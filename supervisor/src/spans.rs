//! Sets of addresses, each a list of spans that are in order and do not overlap.

use trace_format::Span;

/// The parts of `spans` that lie in `set`, and those that do not.
pub fn split(spans: &[Span], set: &[Span]) -> (Vec<Span>, Vec<Span>) {
    let (mut inside, mut outside) = (Vec::new(), Vec::new());
    for span in spans {
        let (mut next, first) = (span.start, set.partition_point(|it| it.end() <= span.start));
        for part in set[first..].iter().map_while(|it| it.intersection(*span)) {
            outside.extend((next < part.start).then(|| Span::between(next, part.start)));
            inside.push(part);
            next = part.end();
        }
        outside.extend((next < span.end()).then(|| Span::between(next, span.end())));
    }
    (inside, outside)
}

pub fn total_length(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.length).sum()
}

#[cfg(test)]
mod tests {
    use trace_format::Addr;

    use super::*;

    fn spans(bits: u64) -> Vec<Span> {
        let set: Vec<_> = (0..64).filter(|bit| bits >> bit & 1 == 1).collect();
        let span = |run: &[u64]| Span { start: Addr(run[0]), length: run.len() as u64 };
        set.chunk_by(|a, b| a + 1 == *b).map(span).collect()
    }

    #[test]
    fn it_agrees_with_sets_of_bits() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let (a, b) = (rng.u64(..) | rng.u64(..), rng.u64(..));
            assert_eq!(split(&spans(a), &spans(b)), (spans(a & b), spans(a & !b)));
        }
    }
}
