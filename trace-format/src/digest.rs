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

/// For a few words and a hurry: no multiplication here waits for another.
#[inline(always)]
pub(crate) fn digest_weighted<const N: usize>(words: [u64; N]) -> u32 {
    let (mut sum, mut power) = (0u64, 1u64);
    for word in words {
        power = power.wrapping_mul(MULTIPLIER);
        sum = sum.wrapping_add(word.wrapping_mul(power % (1 << 31)));
    }
    fold(sum)
}

pub fn digest_bytes(bytes: &[u8]) -> u32 {
    let (words, tail) = bytes.as_chunks::<8>();
    let words = words.iter().map(|word| u64::from_le_bytes(*word));
    let tail = tail.iter().map(|byte| u64::from(*byte));
    fold(words.chain(tail).fold(MULTIPLIER, mix))
}
