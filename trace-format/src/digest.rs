//! A small scalar hash for the checks in events. `rrpage` computes it, and may touch no vector
//! register. It guards against accident, not attack.

use crate::page_hash::KEYS;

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

/// Several times faster than [`digest_bytes`] on a long string, since its four lanes do not wait for
/// one another, and each takes 16 bytes at a step.
#[inline]
pub fn digest_wide(bytes: &[u8]) -> u32 {
    #[inline(always)]
    fn absorb(lane: u64, pair: &[u8; 16]) -> u64 {
        let pair = u128::from_le_bytes(*pair);
        let product = u128::from(pair as u64 ^ KEYS[0]) * u128::from((pair >> 64) as u64 ^ lane);
        product as u64 ^ (product >> 64) as u64
    }
    let (blocks, rest) = bytes.as_chunks::<64>();
    let mut state = KEYS[1];
    if !blocks.is_empty() {
        let mut lanes = [state; 4];
        for block in blocks {
            let ([a, b, c, d], pairs) = (lanes, block.as_chunks().0);
            let step = |lane, index| absorb(lane, &pairs[index]);
            lanes = [step(a, 0), step(b, 1), step(c, 2), step(d, 3)];
        }
        state = lanes.into_iter().fold(state, mix);
    }
    let (pairs, tail) = rest.as_chunks::<16>();
    state = pairs.iter().fold(state, absorb);
    let (words, tail) = tail.as_chunks::<8>();
    state = words.iter().fold(state, |state, word| mix(state, u64::from_le_bytes(*word)));
    fold(state ^ tail.iter().fold(0, |word, byte| word << 8 | u64::from(*byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_counts_in_a_wide_digest() {
        for (length, filler) in (1..=200).flat_map(|length| [(length, 0), (length, 0xff)]) {
            let bytes = &mut [filler; 200][..length];
            let whole = digest_wide(bytes);
            for bit in 0..8 * length {
                bytes[bit / 8] ^= 1 << (bit % 8);
                assert_ne!(digest_wide(bytes), whole, "bit {bit} of {length} bytes");
                bytes[bit / 8] = filler;
            }
        }
    }
}
