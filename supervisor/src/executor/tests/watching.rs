//! The executor's own watchpoints against the CPU's.

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory};

use super::*;

/// Where each run ends, and after how many instructions, up to a syscall.
fn stops(mut guest: Guest, watchpoints: &[Watchpoint]) -> (Vec<(Addr, u64)>, Guest) {
    let mut stops = Vec::new();
    loop {
        let outcome = guest.run(Request { watchpoints, ..Request::default() });
        match outcome.reason {
            Reason::Syscall => return (stops, guest),
            Reason::Watchpoint { .. } | Reason::Access { .. } => {}
            reason => panic!("{reason:?} at {}", guest.registers().ip()),
        }
        stops.push((guest.registers().ip(), outcome.executed));
    }
}

const EVERY_KIND: &str = "
        lea rbx, [rip + data + 1024]
        lea rsp, [rbx + 48]
        mov r12d, 2
    lap:
        mov [rip + data + 1024], r12
        cmp byte ptr [rip + data + 1031], 0
        adc [rbx + 8 * r12], r12
        movups [rbx - 9], xmm0
        movups xmm1, [rbx + 17]
        lea rax, [rbx + 8]
        prefetcht0 [rbx]
        push [rbx]
        pop [rbx + 24]
        call function
        lea rax, [rip + function]
        mov [rbx + 16], rax
        call [rbx + 16]
        push rbp
        mov rbp, rsp
        leave
        lea rsi, [rbx - 200]
        lea rdi, [rbx + 2]
        mov ecx, 5
        rep movsd
        mov ecx, 0
        rep stosq
        std
        lea rdi, [rbx + 16]
        mov ecx, 2
        rep stosq
        cld
        lea rdi, [rbx - 3]
        mov rcx, -1
        mov al, 0
        repe scasb
        mov eax, 0x109
        xlatb
        mov eax, 130
        bts [rbx], rax
        mov rax, -60
        bt [rbx + 32], rax
        xor eax, eax
        mov rcx, fs:[rax + 8]
        mov gs:[16], rcx
        fld1
        fstp tbyte ptr [rbx + 7]
        fnstenv [rbx + 512]
        dec r12d
        jnz lap
        syscall
    function: ret";

#[test]
fn they_stop_where_debug_registers_do() {
    let mut start = Guest::assemble(EVERY_KIND);
    let base = start.symbol("data") + 1024;
    let registers =
        trace_format::Registers { fs_base: base.0, gs_base: base.0, ..start.registers() };
    start.task.set_registers(&registers).unwrap();
    for (access, bits) in [(Access::Write, 0b1001), (Access::ReadOrWrite, 0b1011)] {
        for address in [-8, 0, 8, 16, 24, 40, 512].map(|offset| base + offset as u64) {
            let hardware = start.fork();
            hardware.task.set_debug_register(0, address.0).unwrap();
            hardware.task.set_debug_register(7, 1 | bits << 16).unwrap();
            let (expected, hardware) = stops(hardware, &[]);
            let watchpoint = Watchpoint { range: Span { start: address, length: 8 }, access };
            let (found, software) = stops(start.fork(), &[watchpoint]);
            assert!(!found.is_empty(), "{watchpoint:?}");
            assert_eq!(found, expected, "{watchpoint:?} in {base}");
            assert_eq!(software.registers(), hardware.registers());
        }
    }
}

#[test]
fn reads_are_told_from_writes_among_thousands_of_ranges() {
    let guest = Guest::assemble(
        ".bss; heap: .skip 1 << 20; .text
            lea rbx, [rip + heap]
            mov byte ptr [rbx], 0
            inc byte ptr [rbx]
        a:  mov al, [rbx + 1]
            mov al, [rbx + 2 * 9999]
        b:  mov al, [rbx + 65536]
            mov al, [rbx + 400000]
            mov [rbx + 899999], al
        c:  mov [rbx + 900000], al
            syscall",
    );
    let heap = guest.symbol("heap");
    let at = |offset, length, access| Watchpoint {
        range: Span { start: heap + offset, length },
        access,
    };
    let mut watchpoints: Vec<_> = (0..10_000).map(|index| at(2 * index, 1, Access::Read)).collect();
    watchpoints.push(at(300_000, 600_000, Access::Write));
    let (found, guest) = stops(guest, &watchpoints);
    let places: Vec<_> = found.iter().map(|(place, _)| *place).collect();
    assert_eq!(places, ["a", "b", "c"].map(|label| guest.symbol(label)));
}

#[test]
fn a_gather_reads_only_its_elements() {
    if !is_x86_feature_detected!("avx2") {
        skip!("this CPU lacks AVX2");
    }
    let mut start = Guest::assemble(
        ".data; indices: .long 0, 1, 2, 3, 4, 5, 6, -20; .text
        lea rbx, [rip + data + 1024]
        vmovdqu ymm3, [rip + indices]
        vpcmpeqd ymm1, ymm1, ymm1
        vpgatherdd ymm0, [rbx + 4 * ymm3], ymm1
        syscall",
    );
    for (offset, hits) in [(1024 - 80, 1), (1024 + 27, 1), (1024 + 28, 0)] {
        let range = Span { start: start.symbol("data") + offset, length: 1 };
        let (found, _) = stops(start.fork(), &[Watchpoint { range, access: Access::Read }]);
        assert_eq!(found.len(), hits, "{offset}");
    }
}

#[test]
fn any_instruction_can_be_checked() {
    let (mut random, mut info) = (fastrand::Rng::with_seed(6), InstructionInfoFactory::new());
    let bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(300_000).collect();
    let mut checked = 0;
    for instruction in Decoder::with_ip(64, &bytes, 1 << 40, DecoderOptions::NONE) {
        let mut code = assembler::Assembler::new(layout::BLOCKS.start);
        watch::emit_checks(&mut code, &mut info, &instruction, Access::ReadOrWrite, |_| {
            checked += 1
        });
        assert!(code.finish().len() < 512, "{:?}", instruction.code());
    }
    assert!(checked > 30_000, "{checked}");
}
