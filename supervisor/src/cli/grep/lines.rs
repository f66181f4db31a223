//! Puts lines together from the pieces in which they were written, and searches them.

use memchr::{memchr, memrchr};
use regex::bytes::Regex;

/// Data with no line ends is searched, and forgotten, whenever it has grown to this.
const LONGEST_LINE: usize = 1 << 20;
/// So much of it is then kept, for a match that began in it.
const OVERLAP: usize = 4 << 10;

/// The call that carried a piece.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Origin {
    pub event: u64,
    pub time: u64,
    pub pid: i32,
    pub tid: i32,
}

/// Gets each matching line without its line end, and the origin of the match's first byte.
pub type Found<'a> = &'a mut dyn FnMut(Origin, &[u8]);

/// The line that is not yet whole, of one stream of bytes.
#[derive(Default)]
pub struct Lines {
    bytes: Vec<u8>,
    /// The origin of each of its pieces, with the offset at which that piece starts.
    origins: Vec<(usize, Origin)>,
}

impl Lines {
    pub fn add(&mut self, mut piece: &[u8], origin: Origin, pattern: &Regex, found: Found) {
        if !self.bytes.is_empty()
            && let Some(end) = memchr(b'\n', piece)
        {
            self.hold(&piece[..end], origin);
            self.end(pattern, found);
            piece = &piece[end + 1..];
        }
        if let Some(end) = memrchr(b'\n', piece) {
            search_whole_lines(&piece[..end], pattern, |line| found(origin, line));
            piece = &piece[end + 1..];
        }
        self.hold(piece, origin);
        if self.bytes.len() >= LONGEST_LINE {
            let kept = if self.search(pattern, found) { 0 } else { OVERLAP };
            self.keep_last(kept);
        }
    }

    /// Takes what is held for a whole line.
    pub fn end(&mut self, pattern: &Regex, found: Found) {
        if !self.bytes.is_empty() {
            self.search(pattern, found);
            self.bytes.clear();
            self.origins.clear();
        }
    }

    fn hold(&mut self, piece: &[u8], origin: Origin) {
        if !piece.is_empty() {
            self.origins.push((self.bytes.len(), origin));
            self.bytes.extend_from_slice(piece);
        }
    }

    fn search(&self, pattern: &Regex, found: Found) -> bool {
        let start = pattern.find(&self.bytes).map(|matched| matched.start());
        start.inspect(|start| found(self.origins[self.piece_at(*start)].1, &self.bytes)).is_some()
    }

    fn piece_at(&self, offset: usize) -> usize {
        self.origins.partition_point(|(start, _)| *start <= offset) - 1
    }

    fn keep_last(&mut self, length: usize) {
        let cut = self.bytes.len() - length;
        let first = if length == 0 { self.origins.len() } else { self.piece_at(cut) };
        self.bytes.drain(..cut);
        self.origins.drain(..first);
        self.origins.iter_mut().for_each(|(start, _)| *start = start.saturating_sub(cut));
    }
}

/// Most text has no match, which one search of it all shows soonest. That search may also find a match
/// that spans lines, so only the search of each line counts.
fn search_whole_lines(text: &[u8], pattern: &Regex, found: impl FnMut(&[u8])) {
    if pattern.is_match(text) {
        text.split(|byte| *byte == b'\n').filter(|line| pattern.is_match(line)).for_each(found);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search<'a>(
        pattern: &str,
        pieces: impl IntoIterator<Item = &'a [u8]>,
    ) -> Vec<(u64, Vec<u8>)> {
        let pattern = Regex::new(&format!("(?m){pattern}")).unwrap();
        let (mut lines, mut matches) = (Lines::default(), Vec::new());
        let mut found = |origin: Origin, line: &[u8]| matches.push((origin.event, line.to_vec()));
        for (event, piece) in (0..).zip(pieces) {
            lines.add(piece, Origin { event, ..Origin::default() }, &pattern, &mut found);
        }
        lines.end(&pattern, &mut found);
        matches
    }

    #[test]
    fn the_lines_found_do_not_depend_on_how_the_text_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for pattern in ["ab", "^a.*b$", r"a\s+b", "^$"].repeat(50) {
            let text: Vec<u8> =
                (0..200).map(|_| b"aab \n"[random.usize(..5)]).chain([b'a']).collect();
            let (regex, size) = (Regex::new(pattern).unwrap(), random.usize(1..30));
            let (mut expected, mut offset) = (Vec::new(), 0);
            for line in text.split(|byte| *byte == b'\n') {
                expected.extend(
                    regex
                        .find(line)
                        .map(|it| (((offset + it.start()) / size) as u64, line.to_vec())),
                );
                offset += line.len() + 1;
            }
            assert_eq!(
                search(pattern, text.chunks(size)),
                expected,
                "{pattern} in pieces of {size}"
            );
        }
    }

    #[test]
    fn a_match_is_found_across_the_cut_in_an_endless_line() {
        let filler = vec![b'.'; LONGEST_LINE - 3];
        let matches = search("needle", [&filler[..], b"nee", b"dle", &filler, &filler]);
        assert_eq!(matches.iter().map(|(event, _)| *event).collect::<Vec<_>>(), [1]);
    }
}
