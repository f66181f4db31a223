//! A small scalar hash for the checks in events. `rrpage` computes it, and may touch no vector
//! register. It guards against accident, not attack.

const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline]
fn mix(state: u64, word: u64) -> u64 {
    (state ^ word).wrapping_mul(MULTIPLIER).rotate_left(29)
}

#[inline]
fn fold(state: u64) -> u32 {
    (state.wrapping_mul(MULTIPLIER) >> 32) as u32
}

#[inline]
pub fn digest_words(words: &[u64]) -> u32 {
    fold(words.iter().copied().fold(MULTIPLIER, mix))
}

pub fn digest_bytes(bytes: &[u8]) -> u32 {
    let (words, tail) = bytes.as_chunks::<8>();
    let words = words.iter().map(|word| u64::from_le_bytes(*word));
    let tail = tail.iter().map(|byte| u64::from(*byte));
    fold(words.chain(tail).fold(MULTIPLIER, mix))
}
