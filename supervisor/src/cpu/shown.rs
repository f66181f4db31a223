//! The CPU that a recorded program is told it has.

use trace_format::{CpuidLeaf, Needs};

use super::features::Register::{Eax, Ebx, Ecx, Edx};
use super::features::{Level, Word};
use super::host::{EXTENDED, XSAVE, cpuid, this_cpu};
use crate::sys;

/// Features that no program is shown.
#[rustfmt::skip]
const HIDDEN: &[(Word, u32)] = &[
    // Their results differ from run to run, and they do not trap.
    (Word(1, 0, Ecx), 30),            // RDRAND
    (Word(7, 0, Ebx), 18),            // RDSEED
    (Word(7, 0, Ecx), 22),            // RDPID
    (Word(7, 0, Ecx), 5),             // WAITPKG
    (Word(7, 0, Ebx), 4),             // HLE
    (Word(7, 0, Ebx), 11),            // RTM
    (Word(EXTENDED + 8, 0, Ebx), 4),  // RDPRU
    // These show which register sets the CPU happens to regard as in use.
    (Word(XSAVE, 1, Eax), 0),         // XSAVEOPT
    (Word(XSAVE, 1, Eax), 1),         // XSAVEC
    (Word(XSAVE, 1, Eax), 2),         // XGETBV with ECX = 1
    // The permission to use AMX is refused.
    (Word(7, 0, Edx), 22), (Word(7, 0, Edx), 24), (Word(7, 0, Edx), 25),
];

/// The words that list features. Under a level they hold that level's, and these bits besides,
/// so a feature that is newer than this code is hidden too.
#[rustfmt::skip]
const KEPT: &[(Word, u32)] = &[
    (Word(1, 0, Ecx), 1 << 31), // a hypervisor is present
    (Word(7, 0, Eax), 0), (Word(7, 0, Ebx), 0), (Word(7, 0, Ecx), 0), (Word(7, 0, Edx), 0),
    (Word(7, 1, Eax), 0), (Word(7, 1, Ebx), 0), (Word(7, 1, Ecx), 0), (Word(7, 1, Edx), 0),
    (Word(XSAVE, 1, Eax), 0),
    (Word(EXTENDED + 1, 0, Ecx), 1 << 22), // leaves that describe AMD's topology
    (Word(EXTENDED + 1, 0, Edx), !(1 << 22 | 0b11 << 30)), // all but extended MMX and 3DNow!
    (Word(EXTENDED + 8, 0, Ebx), 0),
];

/// Bits of XCR0.
const X87_AND_SSE: u64 = 0b11;
const AVX: u64 = 1 << 2;

/// This machine's CPU, cut down to a level if there is one.
#[derive(Clone, Copy, Default)]
pub struct Shown(pub Option<Level>);

impl Shown {
    /// The size of an `xsave` area stays true: `xsave` writes what the CPU really has.
    pub fn cpuid(self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let mut values = cpuid(leaf, subleaf);
        // Other leaves ignore `ecx`, which may then hold anything.
        let subleaf = if matches!(leaf, 7 | XSAVE) { subleaf } else { 0 };
        let mut keep = |Word(its_leaf, its_subleaf, register), bits: u32| {
            if (its_leaf, its_subleaf) == (leaf, subleaf) {
                values[register as usize] &= bits;
            }
        };
        HIDDEN.iter().for_each(|&(word, bit)| keep(word, !(1 << bit)));
        if let Some(level) = self.0 {
            KEPT.iter().for_each(|&(word, bits)| keep(word, bits | level.bits_of(word)));
            keep(Word(XSAVE, 0, Eax), self.xcr0() as u32);
        }
        values
    }

    /// The register sets that the program is told are enabled.
    pub fn xcr0(self) -> u64 {
        match self.0 {
            None => sys::cpu::xcr0(),
            Some(Level::Baseline | Level::V2) => X87_AND_SSE,
            Some(Level::V3) => X87_AND_SSE | AVX,
        }
    }

    pub fn needs(self) -> Needs {
        let shown = |it: CpuidLeaf| CpuidLeaf { values: self.cpuid(it.leaf, it.subleaf), ..it };
        Needs { features: this_cpu().features.into_iter().map(shown).collect(), xcr0: self.xcr0() }
    }
}
