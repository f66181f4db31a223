//! The extensions to the x86-64 instruction set, and the levels that group them.

use clap::builder::{EnumValueParser, TypedValueParser};
use trace_format::{CpuidLeaf, Needs};

use super::host::{EXTENDED, this_cpu};
use Register::{Eax, Ebx, Ecx, Edx};

/// A microarchitecture level, as the x86-64 ABI defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Level {
    /// SSE2: every x86-64 CPU
    #[value(name = "x86-64")]
    Baseline,
    /// Up to SSE4.2
    #[value(name = "x86-64-v2")]
    V2,
    /// Up to AVX2
    #[value(name = "x86-64-v3")]
    V3,
}

impl Level {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).expect("none is skipped").get_name().into()
    }

    /// Accepts only the levels that this machine has.
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        EnumValueParser::new().try_map(|level: Self| match &level.lacking_here()[..] {
            [] => Ok(level),
            lacking => Err(format!("this CPU lacks {}; choose a lower level", lacking.join(", "))),
        })
    }

    /// The features of this level that this machine lacks.
    fn lacking_here(self) -> Vec<&'static str> {
        let here = this_cpu().features;
        let lacking = all().filter(|it| it.is_part_of(self) && !it.is_in(&here));
        lacking.map(|feature| feature.name).collect()
    }

    /// The bits of `word` that stand for features of this level.
    pub(super) fn bits_of(self, word: Word) -> u32 {
        let features = all().filter(|it| it.word == word && it.is_part_of(self));
        features.fold(0, |bits, feature| bits | 1 << feature.bit)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// A leaf of `cpuid`, a subleaf, and a register of the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Word(pub u32, pub u32, pub Register);

/// A name, a bit, and the lowest level that has the feature.
type Row = (&'static str, u8, Option<Level>);

const V2: Option<Level> = Some(Level::V2);
const V3: Option<Level> = Some(Level::V3);
const NO: Option<Level> = None;

/// What a program may run only if the CPU has it. Hints, and what is always hidden, are left out.
#[rustfmt::skip]
const FEATURES: &[(Word, &[Row])] = &[
    (Word(1, 0, Ecx), &[
        ("sse3", 0, V2), ("pclmulqdq", 1, NO), ("ssse3", 9, V2), ("fma", 12, V3), ("cx16", 13, V2),
        ("sse4_1", 19, V2), ("sse4_2", 20, V2), ("movbe", 22, V3), ("popcnt", 23, V2),
        ("aes", 25, NO), ("xsave", 26, V3), ("osxsave", 27, V3), ("avx", 28, V3), ("f16c", 29, V3),
    ]),
    (Word(7, 0, Ebx), &[
        ("fsgsbase", 0, NO), ("bmi1", 3, V3), ("avx2", 5, V3), ("bmi2", 8, V3), ("avx512f", 16, NO),
        ("avx512dq", 17, NO), ("adx", 19, NO), ("avx512ifma", 21, NO), ("clflushopt", 23, NO),
        ("clwb", 24, NO), ("avx512pf", 26, NO), ("avx512er", 27, NO), ("avx512cd", 28, NO),
        ("sha_ni", 29, NO), ("avx512bw", 30, NO), ("avx512vl", 31, NO),
    ]),
    (Word(7, 0, Ecx), &[
        ("avx512vbmi", 1, NO), ("ospke", 4, NO), ("avx512_vbmi2", 6, NO), ("gfni", 8, NO),
        ("vaes", 9, NO), ("vpclmulqdq", 10, NO), ("avx512_vnni", 11, NO), ("avx512_bitalg", 12, NO),
        ("avx512_vpopcntdq", 14, NO), ("movdiri", 27, NO), ("movdir64b", 28, NO),
    ]),
    (Word(7, 0, Edx), &[
        ("avx512_4vnniw", 2, NO), ("avx512_4fmaps", 3, NO), ("avx512_vp2intersect", 8, NO),
        ("serialize", 14, NO), ("avx512_fp16", 23, NO),
    ]),
    (Word(7, 1, Eax), &[
        ("sha512", 0, NO), ("sm3", 1, NO), ("sm4", 2, NO), ("avx_vnni", 4, NO),
        ("avx512_bf16", 5, NO), ("cmpccxadd", 7, NO), ("avx_ifma", 23, NO),
    ]),
    (Word(7, 1, Edx), &[
        ("avx_vnni_int8", 4, NO), ("avx_ne_convert", 5, NO), ("avx_vnni_int16", 10, NO),
        ("avx10", 19, NO), ("apx", 21, NO),
    ]),
    (Word(EXTENDED + 1, 0, Ecx), &[
        ("lahf_lm", 0, V2), ("abm", 5, V3), ("sse4a", 6, NO), ("xop", 11, NO), ("fma4", 16, NO),
        ("tbm", 21, NO),
    ]),
    (Word(EXTENDED + 1, 0, Edx), &[
        ("3dnowext", 30, NO), ("3dnow", 31, NO),
    ]),
    (Word(EXTENDED + 8, 0, Ebx), &[
        ("clzero", 0, NO),
    ]),
];

/// Registers that the kernel must have enabled too, as bits of XCR0.
const REGISTER_SETS: [(&str, u64); 3] =
    [("AVX registers", 1 << 2), ("AVX-512 registers", 0b111 << 5), ("APX registers", 1 << 19)];

struct Feature {
    name: &'static str,
    word: Word,
    bit: u8,
    level: Option<Level>,
}

impl Feature {
    fn is_part_of(&self, level: Level) -> bool {
        self.level.is_some_and(|lowest| lowest <= level)
    }

    fn is_in(&self, leaves: &[CpuidLeaf]) -> bool {
        let Word(leaf, subleaf, register) = self.word;
        let found = leaves.iter().find(|it| (it.leaf, it.subleaf) == (leaf, subleaf));
        found.is_some_and(|found| found.values[register as usize] >> self.bit & 1 != 0)
    }
}

fn all() -> impl Iterator<Item = Feature> {
    FEATURES.iter().flat_map(|&(word, rows)| {
        rows.iter().map(move |&(name, bit, level)| Feature { name, word, bit, level })
    })
}

/// The features that a trace needs.
pub fn names(needs: &Needs) -> Vec<&'static str> {
    all().filter(|it| it.is_in(&needs.features)).map(|feature| feature.name).collect()
}

/// What a trace needs and this machine lacks.
pub fn lacking_here(needs: &Needs) -> Vec<&'static str> {
    let here = this_cpu();
    let features = all().filter(|it| it.is_in(&needs.features) && !it.is_in(&here.features));
    let sets = REGISTER_SETS.iter().filter(|(_, bits)| bits & needs.xcr0 & !here.xcr0 != 0);
    features.map(|feature| feature.name).chain(sets.map(|(name, _)| *name)).collect()
}
