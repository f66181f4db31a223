//! The hash in `Event::PageHashes`. Replay also computes it inside the program, between two of its
//! instructions, so it needs only a short scalar loop. It guards against accident, not attack.
//!
//! Each pair of words is mixed with keys that depend on its position, and multiplied. The hash is
//! the sum of the products, each folded to 64 bits.

/// The keys of the first pair of words.
pub const KEYS: [u64; 2] = [0x243f_6a88_85a3_08d3, 0x1319_8a2e_0370_7344];

/// What each later pair adds to both keys.
pub const KEY_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Hashes a page, or any other multiple of 16 bytes.
pub fn page_hash(bytes: &[u8]) -> u64 {
    let (mut sum, mut keys) = (0u64, KEYS);
    for pair in bytes.as_chunks::<8>().0.as_chunks::<2>().0 {
        sum =
            sum.wrapping_add(mix([u64::from_le_bytes(pair[0]), u64::from_le_bytes(pair[1])], keys));
        keys = [keys[0].wrapping_add(KEY_STEP), keys[1].wrapping_add(KEY_STEP)];
    }
    sum
}

/// What the pair of words at this position adds to the hash.
pub fn pair_hash(index: usize, words: [u64; 2]) -> u64 {
    let step = KEY_STEP.wrapping_mul(index as u64);
    mix(words, [KEYS[0].wrapping_add(step), KEYS[1].wrapping_add(step)])
}

#[inline(always)]
fn mix(words: [u64; 2], keys: [u64; 2]) -> u64 {
    let product = u128::from(words[0] ^ keys[0]).wrapping_mul(u128::from(words[1] ^ keys[1]));
    product as u64 ^ (product >> 64) as u64
}
