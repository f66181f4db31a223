//! The parts of an `xsave` area that only replay looks into.

use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::extended::ExtendedState;

/// The size of an area that holds every component that the kernel has enabled.
static AREA_SIZE: LazyLock<usize> = LazyLock::new(|| __cpuid_count(0xd, 0).ebx as usize);

impl ExtendedState {
    /// The inverse of [`Self::trimmed`].
    pub fn from_trimmed(bytes: &[u8]) -> Self {
        let mut area = bytes.to_vec();
        area.resize(*AREA_SIZE, 0);
        Self::from_area(area)
    }

    /// From an area that the `xsave` instruction wrote. It may call the SSE state unused when the
    /// XMM registers are zero, whatever MXCSR holds, and the kernel would then reset MXCSR.
    pub fn from_xsave(mut area: Vec<u8>) -> Self {
        const XMM: std::ops::Range<usize> = 160..416;
        const PARTS_IN_USE: usize = 512;
        const SSE: u8 = 2;
        if area[PARTS_IN_USE] & SSE == 0 {
            area[PARTS_IN_USE] |= SSE;
            area[XMM].fill(0);
        }
        Self::from_area(area)
    }

    /// The 64 bytes of `zmm{number}`. Those that this CPU lacks are zero.
    pub fn vector_register(&self, number: usize) -> [u8; 64] {
        const XMM: usize = 160;
        static OFFSETS: LazyLock<[usize; 3]> =
            LazyLock::new(|| [2, 6, 7].map(|part| __cpuid_count(0xd, part).ebx as usize));
        let [ymm_high, zmm_high, zmm_16_to_31] = *OFFSETS;
        let pieces: &[_] = match number {
            ..16 => &[(XMM, 16), (ymm_high, 16), (zmm_high, 32)],
            _ => &[(zmm_16_to_31, 64)],
        };
        let present = pieces.iter().filter(|(offset, _)| *offset != 0);
        let pieces =
            present.filter_map(|(at, size)| self.area().get(*at..)?.chunks(*size).nth(number % 16));
        let mut bytes = pieces.flatten().copied();
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }
}
