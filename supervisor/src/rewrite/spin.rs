//! Reroutes the way to the trap in a loop that spins through `rrpage`.
//!
//! The trap stays where it is. A jump replaces some of the instructions that lead to it, and a stub repeats
//! the rest. The trace gets a stub that then goes to the trap. Only the recording's enters `rrpage` instead.

use std::cell::LazyCell;

use iced_x86::Instruction;
use rrpage::record::{INSTRUCTION_DONE, Laps};
use trace_format::{Addr, Span};

use super::Code;
use super::decode::Reader;
use super::site::{RecordingStub, Reroute, can_be_covered, detour, entries_among, is_movable};
use super::stub::{Assembler, INT3, JUMP_LENGTH, MAX_STUB};

/// A loop with a trap.
#[derive(Clone, Copy)]
pub struct SpinSite {
    /// The `pause` or short branch that has the trap.
    pub instruction: Instruction,
    /// Where that leads within the loop.
    pub next_in_lap: Addr,
    /// The code that comes last before it in a lap. It ends there, or with a branch to there.
    pub approach: Span,
}

/// As [`super::reroute_time_stamp`]. The window shows the trapped instruction, and not its trap.
pub fn reroute_spin(
    window: Code,
    spin: SpinSite,
    stub: Addr,
    whole: impl FnOnce() -> Option<(Addr, Vec<u8>)>,
    function: Option<(u64, u64)>,
    busy: &[Addr],
) -> Option<Reroute> {
    let (site, approach) = (Addr(spin.instruction.ip()), spin.approach);
    let path: Vec<_> =
        Reader::new(window.between(approach.start, approach.end())).sweep(approach.start).collect();
    let is_last_jump =
        |it: &Instruction| it.is_jmp_short_or_near() && it.near_branch_target() == site.0;
    (path.last()?.next_ip() == approach.end().0
        && path.iter().all(|it| is_movable(it) || is_last_jump(it)))
    .then_some(())?;
    let entries = LazyCell::new(|| entries_among(window, &path, whole, function));
    let is_sealed = |it: &Instruction| {
        (can_be_covered(it) || it.near_branch_target() != 0)
            && entries.as_ref().is_some_and(|all| !all.iter().chain(busy).any(|at| at.0 == it.ip()))
    };
    // A thread often enters such a loop in the middle, so the later the jump the better.
    let run = (0..path.len()).rev().find_map(|start| {
        let is_enough = |it: &Instruction| it.next_ip() - path[start].ip() >= JUMP_LENGTH as u64;
        let run = &path[start..=start + path[start..].iter().position(is_enough)?];
        run[1..].iter().all(is_sealed).then_some(run)
    })?;
    let replaced = Addr(run[0].ip())..Addr(run[run.len() - 1].next_ip());

    let (mut plain, mut origins) = (Assembler::new(stub), Vec::new());
    for it in path.iter().filter(|it| Addr(it.ip()) >= replaced.start) {
        origins.push([plain.here().0, it.ip()]);
        if it.is_jcc_short_or_near()
            && it.near_branch_target() == site.0
            && it.next_ip() == approach.end().0
        {
            let mut opposite = *it;
            opposite.negate_condition_code();
            plain.jump_if(opposite.condition_code(), approach.end())?;
        } else if !is_last_jump(it) {
            plain.relocate(it, window)?;
        }
    }
    let mut fast = Assembler::new(stub);
    fast.emit(&plain.bytes);
    plain.jump(site)?;
    let switch = enter_rrpage(&mut fast, window, spin)?;
    (fast.bytes.len() as u64 <= MAX_STUB).then_some(())?;
    let (tail, switch) = (Span::between(stub, stub), Some(switch));
    let recording =
        Some(RecordingStub { code: fast.bytes, origins: origins.clone(), tail, switch });
    Some(Reroute { recording, ..detour(window, replaced, site, approach.end(), plain, origins)? })
}

/// Keeps the flags and every register. Returns the place of a switch, and the byte that sends all to the site.
fn enter_rrpage(code: &mut Assembler, window: Code, spin: SpinSite) -> Option<(Addr, u8)> {
    let (site, after) = (Addr(spin.instruction.ip()), Addr(spin.instruction.next_ip()));
    let restore = |code: &mut Assembler| {
        code.load_rax(Laps::SAVED_RDX);
        code.emit(&[0x48, 0x92]); // xchg rax, rdx
        code.load_rax(Laps::SAVED_RAX);
    };
    code.emit(&[0xeb, 0]);
    let after_switch = code.here();
    code.store_rax(Laps::SAVED_RAX);
    code.emit(&[0x48, 0x92]);
    code.store_rax(Laps::SAVED_RDX);
    let copy = code.enter_for_instruction(&[spin.next_in_lap, site]);

    let mut done = Assembler::new(copy + INSTRUCTION_DONE);
    restore(&mut done);
    done.relocate(&spin.instruction, window)?;
    done.jump(after)?;
    code.emit(&[0xeb, (done.here() - copy - 2) as u8]);
    code.emit(window.between(site, after).bytes);
    code.emit(&[INT3]);
    code.emit(&done.bytes);
    restore(code);
    let past = i8::try_from(code.here() - after_switch).ok()?;
    code.jump(site)?;
    Some((after_switch - 1, past as u8))
}
