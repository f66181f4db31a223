//! Comparing floating-point and vector registers.

use std::arch::x86_64::__cpuid_count;
use std::ops::Range;
use std::sync::LazyLock;

use crate::executor::{Place, Test};

/// The parts of an `xsave` area, by their bits in `XSTATE_BV`.
const X87: u32 = 0;
const SSE: u32 = 1;
const YMM_HIGH: u32 = 2;
const MASKS: u32 = 5;
const ZMM_HIGH: u32 = 6;
const ZMM_16_TO_31: u32 = 7;
/// This part is not compared, since the kernel changes it when memory is mapped for execution only.
const PROTECTION_KEYS: u32 = 9;

const XSTATE_BV: usize = 512;
const X87_STATUS: usize = 0;
const X87_INITIAL_STATUS: u64 = 0x37f;
const X87_TAGS: usize = 4;
const MXCSR: usize = 24;
const X87_REGISTERS: Range<usize> = 32..160;
const XMM_REGISTERS: Range<usize> = 160..416;

/// A piece of the state that is compared. The rest of the area is padding, or says where the last
/// x87 instruction was.
struct Field {
    bytes: Range<usize>,
    /// While this part is not in use, the field is `initial`, whatever the area holds.
    part: Option<u32>,
    initial: u64,
    /// How a probe finds it, if it can.
    place: Option<Place>,
}

static FIELDS: LazyLock<Vec<Field>> = LazyLock::new(|| {
    let legacy = |offset: usize, part, initial| Field {
        bytes: offset..offset + 4,
        part,
        initial,
        place: Some(Place::Legacy { offset: offset as u16 }),
    };
    let mut fields: Vec<Field> = words(SSE, XMM_REGISTERS).collect();
    for part in (YMM_HIGH..63).filter(|part| *part != PROTECTION_KEYS) {
        let leaf = __cpuid_count(0xd, part);
        let is_the_kernels = leaf.ecx & 1 != 0;
        if !is_the_kernels {
            fields.extend(words(part, leaf.ebx as usize..(leaf.ebx + leaf.eax) as usize));
        }
    }
    fields.extend(X87_REGISTERS.step_by(4).map(|offset| legacy(offset, Some(X87), 0)));
    fields.push(legacy(X87_STATUS, Some(X87), X87_INITIAL_STATUS));
    fields.push(legacy(MXCSR, None, 0));
    fields.push(Field { bytes: X87_TAGS..X87_TAGS + 1, part: Some(X87), initial: 0, place: None });
    fields
});

fn words(part: u32, bytes: Range<usize>) -> impl Iterator<Item = Field> {
    bytes.step_by(8).enumerate().map(move |(index, offset)| {
        let vector = |first_register: usize, first_word: usize, words: usize| Place::Vector {
            register: (first_register + index / words) as u8,
            word: (first_word + index % words) as u8,
        };
        let place = match part {
            SSE => Some(vector(0, 0, 2)),
            YMM_HIGH => Some(vector(0, 2, 2)),
            ZMM_HIGH => Some(vector(0, 4, 4)),
            ZMM_16_TO_31 => Some(vector(16, 0, 8)),
            MASKS if is_x86_feature_detected!("avx512bw") => Some(Place::Mask(index as u8)),
            _ => None,
        };
        Field { bytes: offset..offset + 8, part: Some(part), initial: 0, place }
    })
}

/// A little-endian number, of which the area may lack trailing zeros.
fn number(area: &[u8], bytes: Range<usize>) -> u64 {
    bytes.rev().fold(0, |value, at| value << 8 | u64::from(area.get(at).copied().unwrap_or(0)))
}

/// An entry for each difference between two `xsave` areas: a test for `expected`, if there is one.
pub fn differences(expected: &[u8], found: &[u8]) -> Vec<Option<Test>> {
    let [expected, found] = [expected, found].map(|area| {
        let in_use = number(area, XSTATE_BV..XSTATE_BV + 8);
        move |field: &Field| match field.part {
            Some(part) if in_use & 1 << part == 0 => field.initial,
            _ => number(area, field.bytes.clone()),
        }
    });
    let differing = FIELDS.iter().filter(|field| expected(field) != found(field));
    differing.map(|field| field.place.map(|place| Test { place, value: expected(field) })).collect()
}

/// Whether two `xsave` areas give every register the same value.
pub fn are_same_vectors(expected: &[u8], found: &[u8]) -> bool {
    differences(expected, found).is_empty()
}
