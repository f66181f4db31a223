//! Single instructions, made of random bytes.

use std::collections::HashSet;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use super::*;

/// Whether stepping it twice from the same state can give different results.
fn is_unrepeatable(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let reads_the_machine = [Cpuid, Lsl, Rdpid, Rdpru, Rdrand, Rdseed, Rdtsc, Rdtscp, Xgetbv];
    let upsets_stepping = [Int, Int1, Iret, Iretd, Iretq, Lss, Popf, Popfq, Pushf, Pushfq];
    let is_emulated = [Sgdt, Sidt, Sldt, Smsw, Str, Syscall, Sysenter, Vmcall, Vmmcall];
    let mut odd = [reads_the_machine, is_emulated].concat().into_iter().chain(upsets_stepping);
    odd.any(|mnemonic| mnemonic == instruction.mnemonic())
        || instruction.code().is_save_restore_instruction()
        || instruction.op0_register().is_segment_register()
        || x87::stores_instruction_pointer(instruction)
        || [Fldenv, Frstor, Retf].contains(&instruction.mnemonic())
}

#[test]
fn random_instructions_that_depend_on_their_address() {
    let mut guest = Guest::assemble("jmp here; .section .jit; here: .skip 64, 0x90");
    let mut native = guest.fork();
    let (here, data) = (guest.symbol("here"), guest.symbol("data"));
    let mut start = guest.registers();
    let mut random = fastrand::Rng::with_seed(3);
    let mut tried = HashSet::new();
    while tried.len() < 900 {
        let escapes: [&[u8]; 8] =
            [&[], &[0x0f], &[0x66, 0x0f], &[0x48], &[0xc4], &[0xc5], &[0x62], &[0x67]];
        let mut bytes = random.choice(escapes).unwrap().to_vec();
        bytes.resize_with(15, || random.u8(..));
        let mut decoder = Decoder::with_ip(64, &bytes, here.0, DecoderOptions::NONE);
        let instruction = decoder.decode();
        let offsets = decoder.get_constant_offsets(&instruction);
        let is_relative = instruction.is_ip_rel_memory_operand();
        if instruction.is_invalid()
            || !is_relative && instruction.flow_control() == FlowControl::Next
            || is_unrepeatable(&instruction)
            || !tried.insert((instruction.code(), instruction.memory_base()))
        {
            continue;
        }
        if is_relative {
            let distance = (data + 4096 - Addr(instruction.next_ip())) as u32;
            bytes[offsets.displacement_offset()..][..4].copy_from_slice(&distance.to_le_bytes());
        }
        for register in Gpr::ALL {
            *register.field(&mut start) = data.0 + random.u64(1024..8192);
        }
        (start.rip, start.eflags) = (here.0, 0x202 | random.u64(..) & Probe::FLAGS);
        for side in [&guest, &native] {
            side.task.write(here, &bytes).unwrap();
            side.task.set_registers(&start).unwrap();
        }
        println!("{:?}: {bytes:02x?}", instruction.code());
        compare_with_stepping(&mut guest, &mut native, 1);
    }
}
