//! A set of syscall numbers.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

#[repr(C)]
pub struct CallSet([AtomicU64; Self::NUMBERS as usize / 64]);

impl CallSet {
    /// Higher numbers are in no set. The table has none of them, so they take the slow path anyway.
    pub const NUMBERS: u32 = 512;

    #[inline]
    pub fn contains(&self, number: u32) -> bool {
        self.0
            .get(number as usize / 64)
            .is_some_and(|word| word.load(Relaxed) & 1 << (number % 64) != 0)
    }

    pub fn insert(&self, number: u32) {
        self.0[number as usize / 64].fetch_or(1 << (number % 64), Relaxed);
    }

    pub fn copy_from(&self, other: &Self) {
        self.0.iter().zip(&other.0).for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, Relaxed));
    }
}
