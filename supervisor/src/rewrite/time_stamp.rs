//! Finds each `rdtsc` and `rdtscp` in a file, and reroutes one through `rrpage`.
//!
//! It often begins a loop or a function, so the jump replaces the instruction itself and its neighbours
//! where it can, and else a long instruction shortly before. The stub repeats what was replaced, and
//! jumps back. Only the recording's stub enters `rrpage`. The trace gets one with a plain copy of the
//! instruction, and with room for replay's own way into `rrpage`.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, Register};
use memchr::memmem;
use rrpage::record::INSTRUCTION_DONE;
use trace_format::{Addr, HLT, Span, TIME_STAMP_ROOM};

use super::Code;
use super::branches::SHORT_REACH;
use super::cpuid::may_be_code;
use super::decode::{Reader, leading_to};
use super::elf::Elf;
use super::site::{
    LOOKBACK, RecordingStub, Reroute, can_be_covered, detour, has_own_table, is_movable,
    is_replaceable, last_join, long_instruction, possible_entries, straight_path,
};
use super::stub::{Assembler, INT3, JUMP_LENGTH, MAX_STUB};

/// `mov rdx, rax; bswap rdx; bswap edx; mov eax, eax`, which leave the flags alone.
const SPLIT_RAX: [u8; 10] = [0x48, 0x89, 0xc2, 0x48, 0x0f, 0xca, 0x0f, 0xca, 0x89, 0xc0];

/// Finds those that start in `part` of a segment, each with its trap. Gives `None` if there may be another.
pub fn find(elf: &Elf, segment: Code, part: Span) -> Option<Vec<(Addr, Vec<u8>)>> {
    let mut found = Vec::new();
    for encoding in [&[0x0f, 0x31][..], &[0x0f, 0x01, 0xf9]] {
        let part = segment.between(part.start, part.end() + (encoding.len() as u64 - 1));
        // Candidates come in order, so one sweep serves all in a function.
        let mut swept = Span::between(Addr::NULL, Addr::NULL);
        for address in memmem::find_iter(part.bytes, encoding).map(|at| part.start + at as u64) {
            let around =
                Some(swept).filter(|it| it.contains(address)).or_else(|| elf.function(address));
            let decoded = around.and_then(|rest| {
                let it =
                    Reader::new(segment).sweep(rest.start).find(|it| it.next_ip() > address.0)?;
                swept = Span::between(Addr(it.ip()), rest.end());
                Some(it)
            });
            match decoded {
                Some(it) if !matches!(it.mnemonic(), Mnemonic::Rdtsc | Mnemonic::Rdtscp) => {}
                Some(it) if it.ip() == address.0 => {
                    found.push((address, [&[HLT], &encoding[1..]].concat()))
                }
                None if !may_be_code(segment, address) => {}
                _ => return None,
            }
        }
    }
    Some(found)
}

/// As [`super::reroute_syscall`], for the instruction at `site`. `function` says how far its function
/// reaches on either side.
pub fn reroute_time_stamp(
    window: Code,
    site: Addr,
    stub: Addr,
    whole: impl FnOnce() -> Option<(Addr, Vec<u8>)>,
    function: Option<(u64, u64)>,
    busy: &[Addr],
) -> Option<Reroute> {
    let onward = Reader::new(window.around(site, 0, SHORT_REACH)).sweep(site);
    let onward: Vec<_> = onward.take_while(|it| it.ip() == site.0 || is_movable(it)).collect();
    let (read, after) = onward.split_first()?;
    matches!(read.mnemonic(), Mnemonic::Rdtsc | Mnemonic::Rdtscp).then_some(())?;
    let mut proven = leading_to(window.around(site, LOOKBACK, 0), site);
    let before = straight_path(&proven, site).to_vec();
    let after = after.iter().take(JUMP_LENGTH).take_while(|it| can_be_covered(it));
    let path: Vec<_> = before.iter().chain([read]).chain(after).copied().collect();

    let (first, last) = (Addr(path.first()?.ip()), Addr(onward.last()?.next_ip()));
    let join = last_join(window, &proven, first, site);
    proven.extend(&onward);
    let entries = possible_entries(&proven, first, last, whole);
    let has_table = has_own_table(window, site, function);
    let is_entered = |it: &Instruction| {
        let address = Addr(it.ip());
        // No case of a `switch` begins in the middle of putting the two halves together.
        let joins_halves = address == Addr(read.next_ip())
            && it.mnemonic() == Mnemonic::Shl
            && it.op0_register() == Register::RDX;
        has_table && !joins_halves
            || busy.contains(&address)
            || entries.as_ref().is_none_or(|all| all.contains(&address))
    };
    let covering = (0..=before.len()).rev().find_map(|start| {
        let is_enough = |end: &usize| path[*end].next_ip() - path[start].ip() >= JUMP_LENGTH as u64;
        let run = &path[start..=(before.len()..path.len()).find(is_enough)?];
        let is_sealed = run[1..].iter().all(|it| can_be_covered(it) && !is_entered(it));
        (is_sealed && is_replaceable(&run[0]))
            .then(|| Addr(run[0].ip())..Addr(run[run.len() - 1].next_ip()))
    });
    let after_join = &before[before.partition_point(|it| Addr(it.ip()) < join)..];
    let replaced = covering.or_else(|| long_instruction(after_join))?;
    assemble(window, &path, replaced, read, stub)
}

fn assemble(
    window: Code,
    path: &[Instruction],
    replaced: Range<Addr>,
    read: &Instruction,
    stub: Addr,
) -> Option<Reroute> {
    let (site, end) = (Addr(read.ip()), replaced.end.max(Addr(read.next_ip())));
    let moved = path.iter().filter(|it| (replaced.start..end).contains(&Addr(it.ip())));
    let (mut plain, mut origins) = (Assembler::new(stub), Vec::new());
    let (mut fast, mut fast_origins, mut tail) = (Assembler::new(stub), Vec::new(), stub);
    for instruction in moved {
        origins.push([plain.here().0, instruction.ip()]);
        plain.relocate(instruction, window)?;
        if instruction.ip() == site.0 {
            tail = fast.here();
            let copy =
                enter_rrpage(&mut fast, site, window.between(site, Addr(read.next_ip())).bytes);
            fast_origins.push([copy.0, site.0]);
        } else {
            fast_origins.push([fast.here().0, instruction.ip()]);
            fast.relocate(instruction, window)?;
        }
    }
    plain.jump(end)?;
    plain.emit(&[INT3; TIME_STAMP_ROOM]);
    fast.jump(end)?;
    (fast.bytes.len() as u64 <= MAX_STUB).then_some(())?;
    let tail = Span::between(tail, fast.here());
    let recording =
        Some(RecordingStub { code: fast.bytes, origins: fast_origins, tail, switch: None });
    Some(Reroute { recording, ..detour(window, replaced, site, end, plain, origins)? })
}

/// Stands in for the `instruction` at `site`, in the way that `rrpage` expects. Returns where its copy is.
fn enter_rrpage(code: &mut Assembler, site: Addr, instruction: &[u8]) -> Addr {
    let copy = code.enter_for_instruction(&[site]);
    let padding = INSTRUCTION_DONE as usize - instruction.len() - 2;
    code.emit(instruction);
    code.emit(&[0xeb, (padding + SPLIT_RAX.len()) as u8]); // jmp past the rest
    code.emit(&vec![INT3; padding]);
    code.emit(&SPLIT_RAX);
    copy
}
