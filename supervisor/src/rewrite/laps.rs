//! Reroutes an instruction of a hot loop through a stub that counts how often it runs.
//!
//! Only the recording's stub counts. The trace gets a plain one, and in replay the executor counts.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};
use rrpage::record::Laps;
use trace_format::{Addr, Span};

use super::Code;
use super::branches::SHORT_REACH;
use super::decode::Reader;
use super::site::{
    RecordingStub, Reroute, can_be_covered, detour, entries_among, is_movable, is_replaceable,
};
use super::stub::{Assembler, JUMP_LENGTH, MAX_STUB};

const MOST_INSTRUCTIONS_AHEAD: usize = 48;
/// The length of the five instructions that count.
const COUNTING_LENGTH: u8 = 44;

/// The instructions that a thread at `ip` is likely to run next, if it is in a loop.
pub fn likely_path(window: Code, mut ip: Addr) -> Vec<Instruction> {
    let (mut reader, mut path) = (Reader::new(window), Vec::<Instruction>::new());
    while path.len() < MOST_INSTRUCTIONS_AHEAD && path.iter().all(|it| it.ip() != ip.0) {
        let Some(it) = reader.at(ip) else { break };
        path.push(it);
        let target = it.near_branch_target();
        ip = Addr(match it.flow_control() {
            FlowControl::ConditionalBranch if target <= it.ip() => target,
            FlowControl::UnconditionalBranch => target,
            FlowControl::Next | FlowControl::ConditionalBranch | FlowControl::Call => it.next_ip(),
            _ => break,
        });
    }
    path
}

/// The instructions of `path` at which a jump may fit, the surest first.
pub fn lap_sites(path: &[Instruction], busy: &[Addr]) -> Vec<Addr> {
    let runs = (0..path.len()).filter_map(|start| replaceable_run(&path[start..]));
    let mut runs: Vec<_> =
        runs.filter(|run| run[1..].iter().all(|it| !busy.contains(&Addr(it.ip())))).collect();
    runs.sort_unstable_by_key(|run| (run.len(), run[0].ip()));
    runs.iter().map(|run| Addr(run[0].ip())).collect()
}

/// Where a thread must go from the start of `path`, if it stands in the way of every jump there.
pub fn way_out_of_lap_sites(path: &[Instruction]) -> Option<Addr> {
    let mut places = path.iter().map(|it| Addr(it.ip()));
    // The instructions that a jump would replace begin at the end of the lap.
    let two_laps = path.repeat(2);
    let leaves_room = |place: &Addr| !lap_sites(&two_laps, &[*place]).is_empty();
    places.next().filter(|ip| !leaves_room(ip)).and_then(|_| places.find(leaves_room))
}

/// The first of these instructions, as many as make room for a jump.
fn replaceable_run(path: &[Instruction]) -> Option<&[Instruction]> {
    let first = path.first()?;
    // The executor counts before it runs the first, so nothing may make it try that one twice.
    let has_memory = first.op_kinds().any(|kind| kind == OpKind::Memory);
    let is_sure = (!has_memory || first.mnemonic() == Mnemonic::Lea) && first.op_count() >= 2;
    let is_enough = |it: &Instruction| it.next_ip().wrapping_sub(first.ip()) >= JUMP_LENGTH as u64;
    let run = &path[..=path.iter().position(is_enough)?];
    let can_move = |it| is_replaceable(it) && is_movable(it) && can_be_covered(it);
    (is_sure && run.iter().all(can_move)).then_some(run)
}

/// As [`super::reroute_time_stamp`], for one of the [`lap_sites`]. It counts in the word at `counter`.
pub fn reroute_lap(
    window: Code,
    site: Addr,
    stub: Addr,
    whole: impl FnOnce() -> Option<(Addr, Vec<u8>)>,
    function: Option<(u64, u64)>,
    busy: &[Addr],
    counter: Addr,
) -> Option<Reroute> {
    let onward = Reader::new(window.around(site, 0, SHORT_REACH)).sweep(site);
    let onward: Vec<_> = onward.take_while(is_movable).collect();
    let run = replaceable_run(&onward)?;
    let end = Addr(run.last()?.next_ip());
    if run.len() > 1 {
        let entries = entries_among(window, &onward, whole, function)?;
        let is_covered = |address: &Addr| (site + 1..end).contains(address);
        (!entries.iter().chain(busy).any(is_covered)).then_some(())?;
    }

    let (mut plain, mut counting) = (Assembler::new(stub), Assembler::new(stub));
    count(&mut counting, counter);
    let (origins, own_origins) =
        (repeat(&mut plain, run, window)?, repeat(&mut counting, run, window)?);
    (counting.bytes.len() as u64 <= MAX_STUB).then_some(())?;
    let tail = Span::between(stub, counting.here());
    let recording = Some(RecordingStub {
        code: counting.bytes,
        origins: own_origins,
        tail,
        switch: Some((stub + 1, COUNTING_LENGTH)),
    });
    Some(Reroute { recording, ..detour(window, site..end, site, end, plain, origins)? })
}

/// Keeps the flags and every register. Only the baton's holder runs, so one word can save `rax` for all.
fn count(code: &mut Assembler, counter: Addr) {
    code.emit(&[0xeb, 0]); // The switch: a jump to the next instruction, or past the counting.
    let start = code.here();
    code.store_rax(Laps::SAVED_RAX);
    code.load_rax(counter);
    code.emit(&[0x48, 0x8d, 0x40, 0x01]); // lea rax, [rax + 1]
    code.store_rax(counter);
    code.load_rax(Laps::SAVED_RAX);
    debug_assert_eq!(code.here() - start, u64::from(COUNTING_LENGTH));
}

/// Repeats the instructions and jumps back. Returns the address of each copy with its original's.
fn repeat(code: &mut Assembler, run: &[Instruction], window: Code) -> Option<Vec<[u64; 2]>> {
    let mut origins = Vec::new();
    for instruction in run {
        origins.push([code.here().0, instruction.ip()]);
        code.relocate(instruction, window)?;
    }
    code.jump(Addr(run.last()?.next_ip()))?;
    Some(origins)
}
