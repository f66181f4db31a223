//! The executor against the CPU: one copy of a program runs from the cache, and another natively.

mod branches;
mod conditions;
mod programs;
mod random;
mod watching;

use std::cell::Cell;

use iced_x86::Code;
use syscalls::Sysno;
use trace_format::Addr;

use super::testing::Guest;
use super::*;
use crate::tracee::{Gpr, Signal};

fn budget(instructions: u64) -> Request<'static> {
    Request { budget: Some(instructions), ..Request::default() }
}

/// Runs `count` instructions both ways, or as many as come before a syscall or a signal.
#[track_caller]
fn compare_with_stepping(guest: &mut Guest, native: &mut Guest, count: u64) -> Reason {
    let mut expected = Outcome { executed: 0, reason: Reason::Budget, latest_hit: None };
    while expected.executed < count && expected.reason == Reason::Budget {
        if native.next_instruction().code() == Code::Syscall {
            expected.reason = Reason::Syscall;
            break;
        }
        let (is_string, rcx) =
            (native.next_instruction().is_string_instruction(), native.registers().rcx);
        let signal = native.step().filter(|_| !is_string || native.registers().rcx == rcx);
        expected.executed += u64::from(matches!(signal, None | Some(Signal::SIGTRAP)));
        expected.reason = signal.map_or(Reason::Budget, Reason::Fault);
    }
    assert_eq!(guest.run(budget(count)), expected);
    guest.assert_same_state(native);
    expected.reason
}

/// Compares a program up to its first syscall or signal, in one run and in runs of many lengths.
#[track_caller]
fn check(source: &str) -> Reason {
    let mut start = Guest::assemble(source);
    let mut random = fastrand::Rng::with_seed(1);
    let reasons = [1, 8, 300, u64::MAX].map(|longest| {
        let (mut guest, mut native) = (start.fork(), start.fork());
        loop {
            match compare_with_stepping(&mut guest, &mut native, random.u64(1..=longest)) {
                Reason::Budget => {}
                reason => break reason,
            }
        }
    });
    reasons[0]
}

#[test]
fn branches_of_every_kind() {
    let reason = check(
        "   mov r12d, 12
        lap:
            call leaf
            lea rax, [rip + leaf]
            call rax
            mov [rip + data], rax
            call [rip + data]
            push rax
            call [rsp]
            call pops_argument
            call skips_two_bytes
            ud2
            mov ecx, 3
        1:  loop 1b
            jrcxz 2f
            ud2
        2:  lea rcx, [rip + 3f]
            notrack jmp rcx
        3:  call 4f
        4:  pop rdx
            test r12b, 1
            jz 5f
            stc
        5:  dec r12d
            jnz lap
            syscall
        leaf: adc rbx, r12
            ret
        pops_argument: ret 8
        skips_two_bytes: add qword ptr [rsp], 2
            ret",
    );
    assert_eq!(reason, Reason::Syscall);
}

#[test]
fn relative_operands_flags_and_strings() {
    let reason = check(
        "   mov r12d, 6
        lap:
            mov [rsp - 8], r12
            add [rip + data], r12
            mov ah, [rip + data]
            lea rsi, [rip + data]
            lea edi, [rip + data]
            xchg [rip + data + 8], rsi
            imul rsi, [rip + data + 8], 77
            seto bl
            lock cmpxchg16b [rip + data + 16]
            push [rip + data]
            pop [rip + data + 32]
            movdqu xmm9, [rip + data]
            paddq xmm1, xmm9
            pshufd xmm2, [rip + data], 0x1b
            cmp dword ptr [rip + data], 11
            lea rsi, [rip + data]
            lea rdi, [rip + data + 100]
            mov ecx, 5
            rep movsb
            fild dword ptr [rip + data]
            fsqrt
            fstp qword ptr [rip + data + 40]
            dec r12d
            jnz lap
            syscall",
    );
    assert_eq!(reason, Reason::Syscall);
}

#[test]
fn the_x87_unit_shows_no_address_in_the_cache() {
    let mut guest = Guest::assemble("fld1; last: fsqrt; fnstenv [rip + data]; syscall");
    assert_eq!(guest.run(Request::default()).executed, 3);
    let stored: u32 = guest.task.read_value(guest.symbol("data") + 12).unwrap();
    assert!([guest.symbol("last").0 as u32, 0].contains(&stored), "{stored:#x}");
}

#[test]
fn faults_show_the_programs_own_state() {
    let wild = "mov rax, 0x4141414141414141";
    for (source, signal) in [
        ("jmp 1f; nop; 1: mov rax, [0]", Signal::SIGSEGV),
        ("mov [rip + _start], eax", Signal::SIGSEGV),
        ("xor ecx, ecx; div ecx", Signal::SIGFPE),
        ("ud2", Signal::SIGILL),
        (".byte 0x06", Signal::SIGILL),
        ("hlt", Signal::SIGSEGV),
        ("int3; int3", Signal::SIGTRAP),
        ("xor eax, eax; call rax", Signal::SIGSEGV),
        ("xor eax, eax; call [rax]", Signal::SIGSEGV),
        ("lea rax, [rip + data]; jmp rax", Signal::SIGSEGV),
        ("jmp data", Signal::SIGSEGV),
        (&format!("{wild}; call rax"), Signal::SIGSEGV),
        (&format!("{wild}; call 1f; 1: mov [rsp], rax; ret"), Signal::SIGSEGV),
        ("xor esp, esp; call _start", Signal::SIGSEGV),
        ("lea rax, [rip + _start]; xor esp, esp; call rax", Signal::SIGSEGV),
        ("call 1f; 1: xor esp, esp; ret", Signal::SIGSEGV),
        ("lea rdi, [rip + data + 65530]; mov ecx, 1 << 30; rep stosq", Signal::SIGSEGV),
    ] {
        let source = format!("mov ecx, 7; cmp ecx, 9; {source}");
        assert_eq!(check(&source), Reason::Fault(signal), "{source}");
    }
}

#[test]
fn code_that_changes_itself() {
    let reason = check(
        "   mov r12d, 20
            jmp lap
        .section .jit
        lap:
            mov [rip + 1f + 1], r12b
        1:  mov al, 0
            add bl, al
            call function
            xor byte ptr [rip + function + 2], 8
            lea rax, [rip + function]
            call rax
            dec r12d
            jnz lap
            mov word ptr [rip + 2f], 0x050f
        2:  ud2
        function: inc rdx
            ret",
    );
    assert_eq!(reason, Reason::Syscall);
}

/// HotSpot sets that flag for a moment, to tell a 486 from a 386.
#[test]
fn the_program_may_have_its_alignment_checked() {
    let reason = check(
        "   push 0x40202
            popf
            mov r12d, 3
            jmp lap
        .section .jit
            nop
        lap:
            call function
            lea rax, [rip + function]
            call rax
            dec r12d
            jnz lap
            mov eax, [rip + data + 1]
        function: inc rdx
            ret",
    );
    assert_eq!(reason, Reason::Fault(Signal::SIGBUS));
}

#[test]
fn invalidation_and_overlays_change_what_runs() {
    let mut guest = Guest::assemble("xor eax, eax; lap: add eax, 1; jmp lap");
    let operand = guest.symbol("lap") + 2;
    let lap = Span { start: operand, length: 1 };
    guest.run(budget(2001));
    guest.memory.poke(operand, &[5]).unwrap();
    guest.executor.invalidate(lap);
    guest.run(budget(2000));
    assert_eq!(guest.registers().rax, 6000);

    let overlay = |start: Addr, bytes: &mut [u8]| {
        if let Some(byte) = bytes.get_mut((operand - start) as usize) {
            *byte = 2;
        }
    };
    guest.executor.invalidate(lap);
    guest.run(Request { overlay: Some(&overlay), ..budget(2000) });
    assert_eq!(guest.registers().rax, 8000);

    guest.task.inject(Sysno::mprotect, &[operand.page_down().0, 4096, 1]).unwrap();
    guest.executor.invalidate(Span::pages(operand.page_down(), 1));
    let outcome = guest.run(budget(2000));
    assert_eq!((outcome.executed, outcome.reason), (0, Reason::Fault(Signal::SIGSEGV)));
}

#[test]
fn it_stops_ahead_of_the_entry_of_rrpage() {
    let entry = rrpage::layout::ENTRY;
    let mut guest = Guest::assemble(&format!("mov r11, {entry}; jmp r11"));
    let outcome = guest.run(Request::default());
    assert_eq!((outcome.executed, outcome.reason), (2, Reason::Syscall));
    assert_eq!(guest.registers().ip(), entry);
}

const CALLING_LOOP: &str = "
        xor ebx, ebx
    lap: call function
        cmp ebx, 1000000
        jne lap
    end: syscall
    function: inc ebx
        ret";

#[test]
fn breakpoints_stop_or_are_noted() {
    let mut guest = Guest::assemble(CALLING_LOOP);
    let addresses = &[guest.symbol("function")];
    let with = |on_hit, skip_start, request| Request {
        breakpoints: Breakpoints { addresses, conditions: &[], on_hit, skip_start },
        ..request
    };
    let mut run = |request| {
        let Outcome { executed, reason, latest_hit } = guest.run(request);
        (executed, reason, latest_hit)
    };
    assert_eq!(run(budget(501)), (501, Reason::Budget, None));
    assert_eq!(run(with(OnHit::Stop, false, budget(1))), (1, Reason::Budget, None));
    assert_eq!(run(with(OnHit::Stop, false, budget(900))), (0, Reason::Breakpoint, None));
    assert_eq!(run(with(OnHit::Stop, true, budget(900))), (5, Reason::Breakpoint, None));
    assert_eq!(run(with(OnHit::Note, true, budget(5))), (5, Reason::Budget, None));
    let long = with(OnHit::Note, false, budget(3_000_000));
    assert_eq!(run(long), (3_000_000, Reason::Budget, Some(2_999_995)));
    assert_eq!(run(Request::default()), (5_000_001 - 3_000_512, Reason::Syscall, None));
}

#[test]
fn an_interrupt_keeps_the_count() {
    let mut guest = Guest::assemble("xor eax, eax; lap: inc rax; jmp lap");
    let asked = Cell::new(0);
    let interrupt = || asked.replace(asked.get() + 1) == 3;
    let outcome = guest.run(Request { interrupt: Some(&interrupt), ..Request::default() });
    assert_eq!(outcome.reason, Reason::Interrupted);
    assert_eq!(guest.registers().rax, outcome.executed / 2);
}

#[test]
fn long_string_instructions_do_not_put_off_an_interrupt() {
    let mut guest = Guest::assemble(
        ".bss; heap: .skip 1 << 24; .text
        lap: lea rdi, [rip + heap]; mov ecx, 1 << 24; rep stosb; jmp lap",
    );
    let outcome = guest.run(Request { interrupt: Some(&|| true), ..Request::default() });
    assert_eq!(outcome.reason, Reason::Interrupted);
    assert!(outcome.executed < 1000, "{outcome:?}");
}

#[test]
fn watchpoints_stop_just_after_the_instruction() {
    let mut guest = Guest::assemble(
        "   lea rsp, [rip + data + 72]
            lea rdi, [rip + data]
            mov [rdi + 64], rdi
        a:  jmp 1f
        1:  add [rip + data + 64], rax
        b:  mov ecx, 200
            rep stosb
        c:  call d
        e:  lea rax, [rip + f]
            call rax
        g:  lea rax, [rip + i]
            mov [rip + data + 64], rax
        h:  jmp [rip + data + 64]
        i:  syscall
        d:  ret
        f:  ret",
    );
    let mut native = guest.fork();
    guest.task.set_debug_register(1, guest.symbol("data").0 + 64).unwrap();
    // Register 1: enabled, for reads and writes of eight bytes.
    guest.task.set_debug_register(7, 1 << 2 | 0b1011 << 20).unwrap();
    for label in ["a", "b", "c", "d", "e", "f", "g", "h", "i"] {
        let outcome = guest.run(Request::default());
        assert_eq!(outcome.reason, Reason::Watchpoint { slots: 2 }, "{label}");
        assert_eq!(guest.registers().ip(), guest.symbol(label), "{label}");
        (0..outcome.executed).for_each(|_| assert_eq!(native.step(), None));
        guest.assert_same_state(&native);
    }
    assert_eq!(guest.run(Request::default()).reason, Reason::Syscall);
}

#[test]
fn a_full_cache_starts_afresh() {
    let mut guest = Guest::assemble(
        "   mov r12d, 2
        lap:
        .rept 60000
            dec eax
            jz lap
        .endr
            dec r12d
            jnz lap
            syscall",
    );
    let outcome = guest.run(Request::default());
    assert_eq!((outcome.executed, outcome.reason), (240_005, Reason::Syscall));
}
