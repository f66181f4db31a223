//! Recognises a thread that waits in a loop for another to store something. That cannot happen while
//! it has the baton, so the rest of its slice would be wasted. A wrong guess only costs time.

use std::collections::VecDeque;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, UsedMemory,
};
use trace_format::{Addr, Registers, Span};

use crate::points::address_term;
use crate::rewrite::SpinSite;
use crate::tracee::Memory;

/// How far from the thread a loop may reach, in bytes.
const REACH: u64 = 256;
const LONGEST_LOOP: usize = 24;
const MOST_INSTRUCTIONS_TRIED: usize = 256;

/// A loop that waits for a word of memory to change.
#[derive(Clone, Copy)]
pub struct SpinLoop {
    /// Each lap runs its instruction, which the recorder can run in the thread's place.
    pub site: SpinSite,
    awaited: UsedMemory,
}

impl SpinLoop {
    /// The one that a thread at `ip` is in.
    pub fn at(memory: &Memory, ip: Addr) -> Option<Self> {
        search(memory, ip, &|path, is_lap| is_lap.then(|| Self::of(path))?)
    }

    fn of(lap: &[Instruction]) -> Option<Self> {
        let pause = lap.iter().position(|it| is_pause(it) && it.len() == 2);
        let branch = || lap.iter().position(|it| it.is_jcc_short() && it.len() == 2);
        let (awaited, stores) = accesses(lap);
        let index = pause.or_else(|| branch().filter(|_| !stores))?;
        let rest = [&lap[index + 1..], &lap[..index]].concat();
        let last = rest.chunk_by(|a, b| a.next_ip() == b.ip()).next_back()?;
        let site = SpinSite {
            instruction: lap[index],
            next_in_lap: Addr(rest[0].ip()),
            approach: Span::between(Addr(last[0].ip()), Addr(last[last.len() - 1].next_ip())),
        };
        Some(Self { site, awaited: awaited? })
    }

    pub fn address(&self) -> Addr {
        Addr(self.site.instruction.ip())
    }

    pub fn instruction(&self) -> Span {
        Span::between(self.address(), Addr(self.site.instruction.next_ip()))
    }

    pub fn awaited_word(&self, memory: &Memory, registers: Registers) -> u64 {
        let address = self.awaited.virtual_address(0, |it, _, _| address_term(registers, it));
        let (mut word, size) = ([0; 8], self.awaited.memory_size().size().min(8));
        memory.peek(Addr(address.unwrap_or(0)), &mut word[..size]);
        u64::from_ne_bytes(word)
    }
}

/// Whether a path without calls leads from `ip` to a `pause`, or back to `ip` by a loop that stores
/// nothing and reads the same place on every lap.
pub fn spins_at(memory: &Memory, ip: Addr) -> bool {
    search(memory, ip, &spins).is_some()
}

fn spins(path: &[Instruction], is_lap: bool) -> Option<()> {
    let polls = || matches!(accesses(path), (Some(_), false));
    (path.last().is_some_and(is_pause) || is_lap && polls()).then_some(())
}

fn is_pause(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Pause
}

/// Takes a path, and whether it has led back to its start.
type Judge<'a, T> = &'a dyn Fn(&[Instruction], bool) -> Option<T>;

fn search<T>(memory: &Memory, ip: Addr, judge: Judge<T>) -> Option<T> {
    let (start, mut code) = (ip.0.saturating_sub(REACH), [0; 2 * REACH as usize]);
    let length = memory.peek(Addr(start), &mut code);
    search_code(start, &code[..length], ip.0, judge)
}

/// Tries the short paths from `ip` that make no call.
fn search_code<T>(start: u64, code: &[u8], ip: u64, judge: Judge<T>) -> Option<T> {
    let mut paths = VecDeque::from([(ip, Vec::new())]);
    for _ in 0..MOST_INSTRUCTIONS_TRIED {
        let (address, mut path) = paths.pop_front()?;
        if let Some(found) = judge(&path, address == ip && !path.is_empty()) {
            return Some(found);
        }
        let is_new = path.iter().all(|seen| seen.ip() != address);
        let bytes = code.get(address.wrapping_sub(start) as usize..);
        let Some(bytes) = bytes.filter(|_| is_new && path.len() < LONGEST_LOOP) else { continue };
        let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
        path.push(instruction);
        let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
        match instruction.flow_control() {
            // What follows a trap is the rest of the instruction that it was written over.
            _ if instruction.mnemonic() == Mnemonic::Hlt => {}
            FlowControl::Next => paths.push_back((next, path)),
            FlowControl::UnconditionalBranch => paths.push_back((target, path)),
            FlowControl::ConditionalBranch => paths.extend([(next, path.clone()), (target, path)]),
            _ => {}
        }
    }
    None
}

/// A place outside the stack that a loop reads on every lap, and whether the loop stores anything.
fn accesses(lap: &[Instruction]) -> (Option<UsedMemory>, bool) {
    let is_write = |access| {
        use OpAccess::*;
        matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
    };
    let mut analysis = InstructionInfoFactory::new();
    let (mut changed, mut accesses) = (vec![Register::RSP], Vec::<UsedMemory>::new());
    for instruction in lap {
        let info = analysis.info(instruction);
        let written = info.used_registers().iter().filter(|used| is_write(used.access()));
        changed.extend(written.map(|used| used.register().full_register()));
        accesses.extend(info.used_memory());
    }
    let is_fixed = |load: &&UsedMemory| {
        [load.base(), load.index()].iter().all(|it| !changed.contains(&it.full_register()))
    };
    (accesses.iter().find(is_fixed).copied(), accesses.iter().any(|it| is_write(it.access())))
}

#[cfg(test)]
mod tests {
    use super::{search_code, spins};

    #[test]
    fn tells_waiting_from_working() {
        let loops: [(&str, &[u8], bool); 5] = [
            ("mov eax, [rdi]; test eax, eax; jz", &[0x8b, 0x07, 0x85, 0xc0, 0x74, 0xfa], true),
            ("xchg [rdi], eax; pause; jmp", &[0x87, 0x07, 0xf3, 0x90, 0xeb, 0xfa], true),
            ("inc dword [rdi]; jmp", &[0xff, 0x07, 0xeb, 0xfc], false),
            ("add eax, [rdi]; inc rdi; jnz", &[0x03, 0x07, 0x48, 0xff, 0xc7, 0x75, 0xf9], false),
            ("dec eax; jnz", &[0xff, 0xc8, 0x75, 0xfc], false),
        ];
        for (name, code, expected) in loops {
            for ip in [0x1000, 0x1002] {
                assert_eq!(
                    search_code(0x1000, code, ip, &spins).is_some(),
                    expected,
                    "{name}, from {ip:#x}"
                );
            }
        }
    }
}
