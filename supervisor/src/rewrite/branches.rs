//! Finds the branches into a short stretch of code, by looking at bytes rather than instructions.
//! That errs only on the safe side: it may see a branch where there is none.

use std::ops::RangeInclusive;

use memchr::memmem::Finder;
use trace_format::Addr;

use super::Code;

/// How far a branch with an 8-bit displacement can be from its target.
pub const SHORT_REACH: u64 = 130;

const CALL: u8 = 0xe8;

/// The opcode address and the target of whatever looks like a branch with an 8-bit displacement.
pub fn short_branches(code: Code) -> impl Iterator<Item = (Addr, Addr)> {
    code.bytes.windows(2).zip(0..).filter_map(move |(pair, offset)| {
        let opcode = code.start + offset;
        let target = opcode + 2 + pair[1] as i8 as u64;
        matches!(pair[0], 0x70..=0x7f | 0xe0..=0xe3 | 0xeb).then_some((opcode, target))
    })
}

/// The addresses in `wanted` that a jump, call or `lea` with a 32-bit displacement seems to name.
pub fn long_targets(code: Code, wanted: RangeInclusive<Addr>) -> Vec<Addr> {
    targets(code, wanted, |opcode| match opcode {
        [.., CALL | 0xe9] | [.., 0x0f, 0x80..=0x8f] => true,
        [.., 0x8d, modrm] => modrm & 0xc7 == 0x05,
        _ => false,
    })
}

/// The same, for calls alone.
pub fn call_targets(code: Code, wanted: RangeInclusive<Addr>) -> Vec<Addr> {
    targets(code, wanted, |opcode| opcode.ends_with(&[CALL]))
}

/// `counts` judges the bytes before a displacement.
fn targets(code: Code, wanted: RangeInclusive<Addr>, counts: fn(&[u8]) -> bool) -> Vec<Addr> {
    let offset = |address: Addr| (address - code.start) as i64;
    let (first, last) = (offset(*wanted.start()), offset(*wanted.end()));
    let length = code.bytes.len() as i64;
    let mut targets = Vec::new();
    // Displacements that end within the same 64 KiB share their upper half, which a vectorized
    // search finds far faster than a loop could try every byte.
    for upper in (first - length) >> 16..=last >> 16 {
        let needle = (upper as i16).to_le_bytes();
        let finder = Finder::new(&needle);
        let mut from = (first - ((upper + 1) << 16) - 2).clamp(0, length) as usize;
        let to = (last - (upper << 16)).clamp(0, length) as usize;
        while let Some(found) = code.bytes.get(from..to).and_then(|rest| finder.find(rest)) {
            let end = from + found + 2;
            from += found + 1;
            let field = code.bytes[..end].split_last_chunk().filter(|(before, _)| counts(before));
            let target =
                field.map(|(_, by)| code.start + end as u64 + i32::from_le_bytes(*by) as u64);
            targets.extend(target.filter(|target| wanted.contains(target)));
        }
    }
    targets
}

/// Whether there seems to be a jump through a table, which could land on any instruction nearby.
pub fn has_table_jump(code: Code) -> bool {
    memchr::memchr_iter(0xff, code.bytes).any(|at| {
        let (before, jump) = code.bytes.split_at(at);
        let before = before.strip_suffix(&[0x41]).unwrap_or(before);
        let before = before.strip_suffix(&[0x3e]).unwrap_or(before);
        match (before, jump) {
            // add reg, reg; jmp reg
            ([.., 0x01 | 0x03, 0xc0..=0xff], [_, 0xe0..=0xe7, ..]) => true,
            // jmp [table + reg * 8]
            (_, [_, 0x24, 0xc0..=0xff, ..]) => true,
            _ => false,
        }
    })
}
