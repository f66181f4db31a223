//! Recognises a thread that waits in a loop for another to store something. That cannot happen while
//! it has the baton, so the rest of its slice would be wasted. A wrong guess only costs time.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, UsedMemory,
};
use trace_format::Addr;

use crate::tracee::Memory;

/// How far from the thread a loop may reach, in bytes.
const REACH: u64 = 256;
const LONGEST_LOOP: usize = 24;
const MOST_INSTRUCTIONS_TRIED: usize = 256;

pub fn spins_at(memory: &Memory, ip: Addr) -> bool {
    let (start, mut code) = (ip.0.saturating_sub(REACH), [0; 2 * REACH as usize]);
    let length = memory.peek(Addr(start), &mut code);
    spins(start, &code[..length], ip.0)
}

/// Whether a path without calls leads from `ip` to a `pause`, or back to `ip` by a [polling](polls)
/// loop.
fn spins(start: u64, code: &[u8], ip: u64) -> bool {
    let mut paths = vec![(ip, Vec::new())];
    for _ in 0..MOST_INSTRUCTIONS_TRIED {
        let Some((address, mut path)) = paths.pop() else { break };
        if address == ip && polls(&path) {
            return true;
        }
        let is_new = path.iter().all(|seen: &Instruction| seen.ip() != address);
        let bytes = code.get(address.wrapping_sub(start) as usize..);
        let Some(bytes) = bytes.filter(|_| is_new && path.len() < LONGEST_LOOP) else { continue };
        let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
        if instruction.mnemonic() == Mnemonic::Pause {
            return true;
        }
        path.push(instruction);
        let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
        match instruction.flow_control() {
            FlowControl::Next => paths.push((next, path)),
            FlowControl::UnconditionalBranch => paths.push((target, path)),
            FlowControl::ConditionalBranch => paths.extend([(next, path.clone()), (target, path)]),
            _ => {}
        }
    }
    false
}

/// Whether a loop stores nothing, and reads the same place outside the stack on every lap.
fn polls(lap: &[Instruction]) -> bool {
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
    let is_fixed = |load: &UsedMemory| {
        [load.base(), load.index()].iter().all(|it| !changed.contains(&it.full_register()))
    };
    !accesses.iter().any(|access| is_write(access.access())) && accesses.iter().any(is_fixed)
}

#[cfg(test)]
mod tests {
    use super::spins;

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
                assert_eq!(spins(0x1000, code, ip), expected, "{name}, from {ip:#x}");
            }
        }
    }
}
