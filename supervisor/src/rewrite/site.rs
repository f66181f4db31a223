//! Reroutes a syscall site through `rrpage`.
//!
//! A jump replaces code shortly before the `syscall`, and a stub repeats everything from there on.
//! The `syscall` and what follows it never change, so restarts, returns from signal handlers and
//! declined calls need no help. Replacing one long instruction is always safe. Replacing several
//! short ones is safe only if nothing can arrive between them.

use std::cell::LazyCell;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use trace_format::{Addr, Span};

use super::Code;
use super::branches::{SHORT_REACH, has_table_jump, long_targets, short_branches};
use super::decode::{Reader, is_implausible, leading_to};
use super::stub::{Assembler, INT3, JUMP_LENGTH, MAX_STUB, SYSCALL};

/// How far before its `syscall` a jump may be.
const MAX_MOVED: u64 = 64;

/// Where decoding starts: early enough to have settled where a short branch could come from.
pub(super) const LOOKBACK: u64 = SHORT_REACH + MAX_MOVED;

/// The fields of [`trace_format::Detour`], and what the recorder needs besides.
#[derive(Debug)]
pub struct Reroute {
    pub address: Addr,
    pub original: Vec<u8>,
    pub jump: Vec<u8>,
    pub code: Vec<u8>,
    pub origins: Vec<[u64; 2]>,
    /// The instruction that this is for.
    pub site: Addr,
    /// The end of all that the stub stands in for.
    pub end: Addr,
    /// What the recording has in place of `code`, if that differs.
    pub recording: Option<RecordingStub>,
}

#[derive(Debug)]
pub struct RecordingStub {
    pub code: Vec<u8>,
    pub origins: Vec<[u64; 2]>,
    /// The part from which every way leads to [`Reroute::end`].
    pub tail: Span,
    /// For one that only the holder of the baton may run: a byte that makes it plain, and its place.
    pub switch: Option<(Addr, u8)>,
}

impl Reroute {
    fn replaced(&self) -> Span {
        Span { start: self.address, length: self.jump.len() as u64 }
    }

    /// All that the stub stands in for, with the `syscall`.
    pub fn moved(&self) -> Span {
        Span::between(self.address, self.end)
    }

    pub fn stub(&self) -> Addr {
        Addr(self.origins[0][0])
    }

    /// The stub that the recording has.
    pub fn own_code(&self) -> &[u8] {
        self.recording.as_ref().map_or(&self.code, |it| &it.code)
    }

    pub fn own_origins(&self) -> &[[u64; 2]] {
        self.recording.as_ref().map_or(&self.origins, |it| &it.origins)
    }

    /// If this is for an `rdtsc`, where that stub has its copy, and the first bytes of that.
    pub fn time_stamp(&self) -> Option<(Addr, [u8; 2])> {
        let [copy, _] = self.own_origins().iter().find(|[_, origin]| *origin == self.site.0)?;
        let code = &self.own_code()[(copy - self.stub().0) as usize..];
        trace_format::Instruction::decode_time_stamp(code)?;
        Some((Addr(*copy), *code.first_chunk()?))
    }

    /// The targets of the branches that the jump has replaced, which a later plan could not see.
    pub fn hidden_targets(&self) -> impl Iterator<Item = Addr> {
        let replaced =
            Reader::new(Code { start: self.address, bytes: &self.original }).sweep(self.address);
        replaced.map(|it| Addr(it.near_branch_target())).filter(|target| !target.is_null())
    }

    /// The instructions that can no longer be jumped to.
    pub fn covered(&self) -> impl Iterator<Item = Addr> {
        self.origins[1..]
            .iter()
            .map(|[_, origin]| Addr(*origin))
            .filter(|it| self.replaced().contains(*it))
    }
}

/// Plans a detour for the `syscall` at `site`, through a stub at `stub`.
///
/// `window` is the current code around the site, and `whole` fetches all of its mapping. `busy` is
/// where threads will resume, in interrupted frames too.
pub fn reroute_syscall(
    window: Code,
    site: Addr,
    stub: Addr,
    whole: impl FnOnce() -> Option<(Addr, Vec<u8>)>,
    busy: &[Addr],
) -> Option<Reroute> {
    if window.around(site, 0, 2).bytes != SYSCALL {
        return None;
    }
    let proven = leading_to(window.around(site, LOOKBACK, 0), site);
    let path = straight_path(&proven, site);
    let first = Addr(path.first()?.ip());

    // Every way to the syscall passes through the instructions after the last join.
    let join = last_join(window, &proven, first, site);
    let (before_join, after_join) = path.split_at(path.partition_point(|i| Addr(i.ip()) < join));

    let entries = LazyCell::new(|| {
        (!has_table_jump(window)).then_some(())?;
        let mut entries = possible_entries(&proven, first, site, whole)?;
        entries.extend(busy);
        Some(entries)
    });
    let is_sealed = |run: &Range<Addr>| {
        let is_inside = |&entry: &Addr| run.start < entry && entry < run.end;
        entries.as_ref().is_some_and(|entries| !entries.iter().any(is_inside))
    };
    let replaced = long_instruction(after_join)
        .or_else(|| short_runs(after_join).find(is_sealed))
        .or_else(|| long_instruction(before_join))
        .or_else(|| short_runs(before_join).find(is_sealed))?;
    assemble(window, path, replaced, site, stub)
}

/// The last of the `proven` instructions, as far back as a stub could repeat them.
pub(super) fn straight_path(proven: &[Instruction], site: Addr) -> &[Instruction] {
    let fits = |instruction: &&Instruction| {
        site.0 - instruction.ip() <= MAX_MOVED && is_movable(instruction)
    };
    let (before, path) =
        proven.split_at(proven.len() - proven.iter().rev().take_while(fits).count());
    // What follows a `hlt` may be the rest of the instruction that it was written over.
    let follows_trap = before.last().is_some_and(|last| last.mnemonic() == Mnemonic::Hlt);
    path.get(usize::from(follows_trap)..).unwrap_or_default()
}

pub(super) fn is_movable(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        // Padding and `endbr64` mark places where code is entered, perhaps through a pointer.
        Nop | Endbr64 => false,
        // These trap, and are known by their address.
        Cpuid | Hlt | Rdtsc | Rdtscp => false,
        _ if is_implausible(instruction) => false,
        _ => instruction.flow_control() == FlowControl::Next || instruction.is_jcc_short_or_near(),
    }
}

/// The last address from `first` to `site` to which nearby code branches, or else `first`.
pub(super) fn last_join(window: Code, proven: &[Instruction], first: Addr, site: Addr) -> Addr {
    let following = Reader::new(window.around(site, 0, SHORT_REACH)).sweep(site);
    let decoded = proven.iter().copied().chain(following).map(|i| Addr(i.near_branch_target()));
    let targets = decoded.chain(long_targets(window, first..=site));
    targets.filter(|&target| target <= site).fold(first, Addr::max)
}

/// Every address from `first` to `site` to which anything but a table might branch.
pub(super) fn possible_entries(
    proven: &[Instruction],
    first: Addr,
    site: Addr,
    whole: impl FnOnce() -> Option<(Addr, Vec<u8>)>,
) -> Option<Vec<Addr>> {
    let (start, bytes) = whole()?;
    let whole = Code { start, bytes: &bytes };
    let mut entries = long_targets(whole, first..=site);
    // Where the instructions are known, bytes that only look like a branch do not count.
    let known = Addr(proven.first()?.ip())..site;
    let nearby = short_branches(whole.around(site, LOOKBACK, SHORT_REACH));
    entries.extend(nearby.filter(|(opcode, _)| !known.contains(opcode)).map(|(_, target)| target));
    entries.extend(proven.iter().map(|instruction| Addr(instruction.near_branch_target())));
    Some(entries)
}

/// Where something may branch to among the instructions `onward`. `None` means
/// anywhere, as by a table. `function` says how far their function reaches on either side.
pub(super) fn entries_among(
    window: Code,
    onward: &[Instruction],
    whole: impl FnOnce() -> Option<(Addr, Vec<u8>)>,
    function: Option<(u64, u64)>,
) -> Option<Vec<Addr>> {
    let (first, end) = (Addr(onward.first()?.ip()), Addr(onward.last()?.next_ip()));
    (!has_own_table(window, first, function)).then_some(())?;
    let mut proven = leading_to(window.around(first, LOOKBACK, 0), first);
    proven.extend(onward);
    possible_entries(&proven, first, end, whole)
}

/// A table leads only into the function that jumps through it.
pub(super) fn has_own_table(window: Code, site: Addr, function: Option<(u64, u64)>) -> bool {
    has_table_jump(function.map_or(window, |(before, after)| window.around(site, before, after)))
}

/// Branches stay in place, so that the scan for a later site still sees them.
pub(super) fn is_replaceable(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Next
}

/// A signal's handler could not return to an instruction under a jump, so that must not fault.
pub(super) fn can_be_covered(instruction: &Instruction) -> bool {
    let is_local = matches!(instruction.memory_base(), Register::RSP | Register::RBP);
    let has_memory = instruction.op_kinds().any(|kind| kind == iced_x86::OpKind::Memory);
    is_replaceable(instruction)
        && (!has_memory || is_local || instruction.mnemonic() == Mnemonic::Lea)
        && !instruction.is_string_instruction()
        && !matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv)
}

pub(super) fn long_instruction(path: &[Instruction]) -> Option<Range<Addr>> {
    let long = path.iter().rfind(|i| i.len() >= JUMP_LENGTH && is_replaceable(i))?;
    Some(Addr(long.ip())..Addr(long.next_ip()))
}

/// The runs of instructions that just hold a jump, last first.
fn short_runs(path: &[Instruction]) -> impl Iterator<Item = Range<Addr>> {
    (0..path.len()).rev().filter_map(|index| {
        let start = path[index].ip();
        let mut ends = path[index..].iter().take_while(|i| is_replaceable(i)).map(|i| i.next_ip());
        let end = ends.find(|end| end - start >= JUMP_LENGTH as u64)?;
        Some(Addr(start)..Addr(end))
    })
}

fn assemble(
    window: Code,
    path: &[Instruction],
    replaced: Range<Addr>,
    site: Addr,
    stub: Addr,
) -> Option<Reroute> {
    let mut code = Assembler::new(stub);
    let mut origins = Vec::new();
    for instruction in path.iter().skip_while(|i| Addr(i.ip()) < replaced.start) {
        origins.push([code.here().0, instruction.ip()]);
        code.relocate(instruction, window)?;
    }
    origins.push([code.here().0, site.0]);
    code.enter_rrpage(site + SYSCALL.len() as u64)?;

    detour(window, replaced, site, site + SYSCALL.len() as u64, code, origins)
}

/// Replaces some code with a jump to `code`, which stands in for all from there to `end`.
pub(super) fn detour(
    window: Code,
    replaced: Range<Addr>,
    site: Addr,
    end: Addr,
    code: Assembler,
    origins: Vec<[u64; 2]>,
) -> Option<Reroute> {
    let original = window.between(replaced.start, replaced.end).bytes.to_vec();
    let mut jump = Assembler::new(replaced.start);
    jump.jump(Addr(origins.first()?[0]))?;
    jump.bytes.resize(original.len(), INT3);
    (code.bytes.len() as u64 <= MAX_STUB).then_some(Reroute {
        site,
        end,
        recording: None,
        address: replaced.start,
        original,
        jump: jump.bytes,
        code: code.bytes,
        origins,
    })
}
