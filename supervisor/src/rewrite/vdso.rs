//! Turns the vDSO's functions, which read the kernel's memory and the TSC, into syscalls.
//!
//! Most of the kernel's code is erased. Each function becomes a jump, since some are only that long,
//! to a stub in the room that this leaves. Those that touch nothing but their arguments stay. So does
//! the body of `clock_gettime`, which only `rrpage` calls.

use anyhow::{Context, Result, ensure};
use gimli::{DW_CFA_nop, DW_EH_PE_sdata4};
use iced_x86::{FlowControl, Instruction, Mnemonic};
use linux_raw_sys::errno::ENOSYS;
use object::elf::SHT_DYNSYM;
use syscalls::Sysno;
use trace_format::{Addr, Span};

use super::Code;
use super::decode::Reader;
use super::elf::{Elf, Frame, extent};
use super::stub::{Assembler, ENTER_LENGTH, INT3, JUMP_LENGTH, SYSCALL};

/// The functions that take the same arguments as the syscalls they are named after.
const SYSCALLS: [Sysno; 5] =
    [Sysno::clock_gettime, Sysno::clock_getres, Sysno::gettimeofday, Sysno::time, Sysno::getcpu];

const STUB_ROOM: u64 = 32;
const RET: u8 = 0xc3;

/// The image to map in place of the kernel's. It works at any address.
pub struct Vdso {
    pub image: Vec<u8>,
    /// The offset of the kernel's own `clock_gettime`, which fails in place of making a syscall.
    pub clock: Option<u64>,
}

pub fn vdso(image: &[u8]) -> Result<Vdso> {
    let rewritten = rewrite(image, true).or_else(|_| rewrite(image, false));
    rewritten.context("this kernel's vDSO has a layout that Backspin does not know")
}

/// The changes that leave the kernel's code whole, so that a thread can still return into it.
pub struct VdsoDetours {
    /// Stubs that make real syscalls, and need no `rrpage` for that.
    pub stubs: Vec<u8>,
    /// The writes that send each function to its stub, and each stub into `rrpage`.
    pub patches: Vec<(Addr, Vec<u8>)>,
}

/// For the vDSO in `image`, with stubs that are to lie at `place`.
pub fn vdso_detours(image: Code, place: Addr) -> Option<VdsoDetours> {
    const NOP: [u8; 3] = [0x0f, 0x1f, 0x00];
    let elf = Elf::parse(image.bytes)?;
    let (_, loaded) = elf.executable_segments().next()?;
    let (mut stubs, mut patches) = (Assembler::new(place), Vec::new());
    for (name, extent) in elf.symbols(SHT_DYNSYM).filter(|(name, _)| name.starts_with(b"__vdso_")) {
        let start = stubs.here();
        let call = if name == b"__vdso_getrandom" {
            // Its callers do not fall back once they have their state. Asking for that has -1 in r8.
            stubs.emit(&[0x49, 0x83, 0xf8, 0xff, 0x75, 8]); // cmp r8, -1; jne over the next two
            stubs.emit(&stub(start, None)?);
            Sysno::getrandom
        } else if let Some(call) = syscall_named(name) {
            call
        } else {
            continue;
        };
        let mut code = stub(stubs.here(), Some(call))?;
        let jump = code.len() - 1 - SYSCALL.len() - NOP.len();
        patches
            .push((stubs.here() + jump as u64, code.splice(jump..jump + NOP.len(), NOP).collect()));
        stubs.emit(&code);
        let mut entry = Assembler::new(image.start + (extent.start - loaded.start));
        let address = entry.here();
        entry.jump(start)?;
        patches.push((address, entry.bytes));
    }
    Some(VdsoDetours { stubs: stubs.bytes, patches })
}

fn rewrite(image: &[u8], keeps_clock: bool) -> Result<Vdso> {
    let elf = Elf::parse(image).context("it is not an x86-64 ELF image")?;
    let (_, loaded) = elf.executable_segments().next().context("it has no code")?;
    let section = |name| elf.section(name).with_context(|| format!("it has no {name}"));
    let (text, unwind_table) = (section(".text")?, section(".eh_frame")?);
    let mut output = image.to_vec();
    let mut write = |address: Addr, bytes: &[u8]| -> Result<()> {
        let rest = output.get_mut((address - loaded.start) as usize..);
        let place = rest.and_then(|rest| rest.get_mut(..bytes.len()));
        place.context("an address lies outside it")?.copy_from_slice(bytes);
        Ok(())
    };
    write(text.start, &vec![INT3; text.bytes.len()])?;

    let mut frames = elf.frames();
    let clock = elf.symbols(SHT_DYNSYM).find(|(name, _)| *name == b"__vdso_clock_gettime");
    let clock = clock.filter(|_| keeps_clock).map(|(_, extent)| extent.start);
    let body = clock.map_or(Some(Vec::new()), |start| take_reachable(text, &mut frames, start));
    let body = body.context("its clock_gettime cannot be followed")?;
    // With no rules of its own, an entry says that the return address is on top of the stack.
    for frame in &frames {
        let rules = unwind_rules(unwind_table, frame)?;
        write(rules.start, &vec![DW_CFA_nop.0; rules.bytes.len()])?;
    }

    let kept: Vec<_> = elf.symbols(SHT_DYNSYM).filter(|(name, _)| is_pure(name)).collect();
    for extent in kept.iter().map(|(_, extent)| extent).chain(&body) {
        write(extent.start, text.between(extent.start, extent.end()).bytes)?;
    }
    for instruction in body.iter().flat_map(|extent| instructions_in(text, *extent)) {
        if instruction.mnemonic() == Mnemonic::Syscall {
            // The call's number then stays in `rax`, where only zero means success.
            write(Addr(instruction.ip()), &[0x66, 0x90])?;
        }
    }

    let mut functions: Vec<_> = (elf.symbols(SHT_DYNSYM).filter(|(name, _)| !is_pure(name)))
        .map(|(name, extent)| (Span { length: JUMP_LENGTH as u64, ..extent }, syscall_named(name)))
        .collect();
    functions.sort_by_key(|(jump, call)| (jump.start, call.is_none()));
    functions.dedup_by_key(|(jump, _)| jump.start);
    ensure!(functions.windows(2).all(|two| !two[0].0.overlaps(two[1].0)), "its functions overlap");
    let is_in_body =
        |jump: Span| Some(jump.start) != clock && body.iter().any(|it| it.overlaps(jump));
    ensure!(!functions.iter().any(|(jump, _)| is_in_body(*jump)), "its functions call each other");

    let mut free = (frames.iter().map(extent).flat_map(stub_places))
        .filter(|&place| !functions.iter().any(|(jump, _)| jump.overlaps(place)))
        .filter(|&place| !kept.iter().any(|(_, extent)| extent.overlaps(place)));
    for &(entry, call) in &functions {
        let place = free.next().context("it has too little room")?.start;
        let mut jump = Assembler::new(entry.start);
        let code = jump.jump(place).and(stub(place, call)).context("it is too large")?;
        write(entry.start, &jump.bytes)?;
        write(place, &code)?;
    }
    let Some(start) = clock else { return Ok(Vdso { image: output, clock: None }) };
    let place = free.next().context("it has too little room")?.start;
    write(place, &prologue(text, start, place).context("its clock_gettime begins strangely")?)?;
    Ok(Vdso { image: output, clock: Some(place - loaded.start) })
}

fn instructions_in(text: Code, extent: Span) -> impl Iterator<Item = Instruction> {
    Reader::new(text.between(extent.start, extent.end())).sweep(extent.start)
}

/// Takes out of `frames` all that the function at `start` can reach, and gives their extents.
fn take_reachable(text: Code, frames: &mut Vec<Frame>, start: Addr) -> Option<Vec<Span>> {
    let (mut reached, mut targets) = (Vec::<Span>::new(), vec![start]);
    while let Some(target) = targets.pop() {
        if reached.iter().any(|it| it.contains(target)) {
            continue;
        }
        let found =
            extent(&frames.remove(frames.iter().position(|it| extent(it).contains(target))?));
        let all: Vec<_> = instructions_in(text, found).collect();
        let is_indirect = |it: &Instruction| {
            matches!(it.flow_control(), FlowControl::IndirectBranch | FlowControl::IndirectCall)
        };
        let enters_jump =
            |it: &Instruction| it.near_branch_target().wrapping_sub(start.0) < JUMP_LENGTH as u64;
        let is_plain = !all.iter().any(|it| is_indirect(it) || enters_jump(it));
        (is_plain && all.last()?.next_ip() == found.end().0).then_some(())?;
        targets
            .extend(all.iter().map(|it| Addr(it.near_branch_target())).filter(|it| !it.is_null()));
        reached.push(found);
    }
    Some(reached)
}

/// Code for `place` that does what the function at `start` did before a jump took its first bytes.
fn prologue(text: Code, start: Addr, place: Addr) -> Option<Vec<u8>> {
    let (mut code, mut rest) = (Assembler::new(place), start);
    for it in Reader::new(text).sweep(start).take_while(|it| it.ip() < start.0 + JUMP_LENGTH as u64)
    {
        if it.is_jmp_short_or_near() {
            rest = Addr(it.near_branch_target());
            break;
        }
        (it.flow_control() == FlowControl::Next || it.is_jcc_short_or_near()).then_some(())?;
        code.relocate(&it, text)?;
        rest = Addr(it.next_ip());
    }
    code.jump(rest)?;
    (code.bytes.len() as u64 <= STUB_ROOM).then_some(code.bytes)
}

/// These release a lock with a `cmpxchg`, and have no syscall to fall back on. The kernel knows their
/// addresses, to finish one that a signal interrupts.
pub(super) fn is_pure(symbol: &[u8]) -> bool {
    symbol.starts_with(b"__vdso_futex_robust_list")
}

fn syscall_named(symbol: &[u8]) -> Option<Sysno> {
    let name = symbol.strip_prefix(b"__vdso_").unwrap_or(symbol);
    SYSCALLS.into_iter().find(|call| call.name().as_bytes() == name)
}

fn stub_places(function: Span) -> impl Iterator<Item = Span> {
    (0..function.length / STUB_ROOM)
        .map(move |index| Span { start: function.start + index * STUB_ROOM, length: STUB_ROOM })
}

/// A function that makes `call`, or else fails with `ENOSYS` so that its caller falls back.
fn stub(start: Addr, call: Option<Sysno>) -> Option<Vec<u8>> {
    let mut code = Assembler::new(start);
    if let Some(call) = call {
        code.emit(&[0xb8]); // mov eax, number
        code.emit(&call.id().to_le_bytes());
        // `rrpage` declines a call by jumping to the `syscall` before the resume address.
        code.enter_rrpage(code.here() + ENTER_LENGTH + SYSCALL.len() as u64)?;
        code.emit(&SYSCALL);
    } else {
        code.emit(&[0x48, 0xc7, 0xc0]); // mov rax, -ENOSYS
        code.emit(&ENOSYS.wrapping_neg().to_le_bytes());
    }
    code.emit(&[RET]);
    Some(code.bytes)
}

/// The part of an unwind entry that says how its function changes the stack.
fn unwind_rules<'a>(table: Code<'a>, frame: &Frame) -> Result<Code<'a>> {
    // Four 32-bit fields (length, parent, start, size) and an empty augmentation come first.
    const HEADER: u64 = 17;
    let format = frame.cie().fde_address_encoding().map(|encoding| encoding.format());
    ensure!(
        format == Some(DW_EH_PE_sdata4) && !frame.cie().has_lsda(),
        "its unwind table has an unusual encoding"
    );
    let start = table.start + frame.offset() as u64;
    Ok(table.between(start + HEADER, start + 4 + frame.entry_len() as u64))
}
