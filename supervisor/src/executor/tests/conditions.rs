//! Compiled conditions against Rust's own arithmetic.

use super::super::Binary::*;
use super::super::Operation::{Bury, Constant, End, Jump, JumpIf, Pick, Pop, Register};
use super::super::Sign::*;
use super::super::Unary::*;
use super::*;

/// Whether a run of one instruction stops at a breakpoint instead.
fn holds(guest: &mut Guest, operations: &[Operation]) -> bool {
    let (before, address) = (guest.registers(), guest.registers().ip());
    let conditions = &[Condition::new(address, operations).unwrap()];
    let breakpoints = Breakpoints { addresses: &[address], conditions, ..Breakpoints::default() };
    let reason = guest.run(Request { breakpoints, ..budget(1) }).reason;
    assert_eq!(guest.registers(), before);
    reason == Reason::Breakpoint
}

#[track_caller]
fn assert_gives(guest: &mut Guest, operations: &[Operation], value: u64) {
    for (guess, is_right) in [(value, true), (value ^ 1 << 40, false)] {
        let test = [operations, &[Constant(guess), Operation::Binary(Equal), End]].concat();
        assert_eq!(holds(guest, &test), is_right, "{test:x?}");
    }
}

#[test]
fn operations_give_what_rust_gives() {
    let guest = &mut Guest::assemble("stay: jmp stay");
    let data = guest.symbol("data");
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..10 {
        let (a, b) = (random.u64(..), (random.i64(..) >> random.u8(..60)) as u64);
        let (signed_a, signed_b, bits) = (a as i64, b as i64, random.u8(1..64));
        for (binary, right, value) in [
            (Add, b, a.wrapping_add(b)),
            (Subtract, b, a.wrapping_sub(b)),
            (Multiply, b, a.wrapping_mul(b)),
            (Divide(Signed), b, (signed_a / signed_b) as u64),
            (Divide(Unsigned), b, a / b),
            (Remainder(Signed), b, (signed_a % signed_b) as u64),
            (Remainder(Unsigned), b, a % b),
            (ShiftLeft, bits.into(), a << bits),
            (ShiftRight(Signed), bits.into(), (signed_a >> bits) as u64),
            (ShiftRight(Unsigned), bits.into(), a >> bits),
            (And, b, a & b),
            (Or, b, a | b),
            (Xor, b, a ^ b),
            (Less(Signed), b, (signed_a < signed_b).into()),
            (Less(Unsigned), b, (a < b).into()),
        ] {
            assert_gives(guest, &[Constant(a), Constant(right), Operation::Binary(binary)], value);
        }
        guest.task.write(data, &a.to_le_bytes()).unwrap();
        for (unary, operand, value) in [
            (Load8, data.0, a & 0xff),
            (Load16, data.0, a & 0xffff),
            (Load32, data.0, a & 0xffff_ffff),
            (Load64, data.0, a),
            (SignExtend(bits), a, (signed_a << (64 - bits) >> (64 - bits)) as u64),
            (ZeroExtend(bits), a, a % (1 << bits)),
            (IsZero, a & 1, !a & 1),
            (Not, a, !a),
        ] {
            assert_gives(guest, &[Constant(operand), Operation::Unary(unary)], value);
        }
    }
}

#[test]
fn registers_the_stack_and_jumps() {
    let guest = &mut Guest::assemble("stay: jmp stay");
    let (mut registers, mut random) = (guest.registers(), fastrand::Rng::with_seed(5));
    Gpr::ALL.iter().for_each(|register| *register.field(&mut registers) = random.u64(..));
    registers.eflags |= Probe::FLAGS;
    guest.task.set_registers(&registers).unwrap();
    for register in Gpr::ALL {
        let after_a_division = [Constant(7), Constant(4), Operation::Binary(Divide(Signed))];
        let operations = [&after_a_division[..], &[Register(register)]].concat();
        assert_gives(guest, &operations, register.get(registers));
    }
    let start = [Constant(1), Constant(2), Constant(3)];
    for (shuffle, top_first) in [(Bury(1), [2, 3, 1]), (Bury(2), [2, 1, 3]), (Pop, [2, 1, 0])] {
        for (depth, value) in top_first.into_iter().enumerate() {
            let operations = [&[Constant(0)], &start[..], &[shuffle, Pick(depth as u8)]].concat();
            assert_gives(guest, &operations, value);
        }
    }
    for (test, value) in [(0, 15), (9, 25)] {
        let choice = [Constant(5), Constant(test), JumpIf(5), Constant(10), Jump(6), Constant(20)];
        assert_gives(guest, &[&choice[..], &[Operation::Binary(Add)]].concat(), value);
    }
}

#[test]
fn a_condition_that_fails_to_run_holds() {
    let guest = &mut Guest::assemble("stay: jmp stay");
    for failing in [
        &[Constant(8), Operation::Unary(Load64)][..],
        &[Constant(1 << 60), Operation::Unary(Load8)],
        &[Constant(1), Constant(0), Operation::Binary(Remainder(Unsigned))],
        &[Constant(1), Constant(64), Operation::Binary(ShiftLeft)],
    ] {
        assert!(holds(guest, &[failing, &[Constant(0), End]].concat()), "{failing:?}");
    }
}

#[test]
fn malformed_conditions_are_refused() {
    for operations in [
        &[][..],
        &[End],
        &[Constant(1)],
        &[Jump(0)],
        &[Constant(1), JumpIf(9), Constant(1), End],
        &[Constant(1), Pick(1), End],
        &[Constant(1), Constant(1), JumpIf(4), Constant(1), End],
        &[vec![Constant(1); 300], vec![End]].concat(),
    ] {
        assert_eq!(Condition::new(Addr::NULL, operations), None, "{operations:?}");
    }
}

#[test]
fn a_breakpoint_is_hit_where_any_of_its_conditions_holds() {
    let mut guest = Guest::assemble(CALLING_LOOP);
    let address = guest.symbol("function");
    let conditions = &[700_000, 300_000].map(|lap| {
        let operations = [Register(Gpr::Rbx), Constant(lap), Operation::Binary(Equal), End];
        Condition::new(address, &operations).unwrap()
    });
    let mut run = |on_hit| {
        let breakpoints =
            Breakpoints { addresses: &[address], conditions, on_hit, skip_start: true };
        guest.run(Request { breakpoints, ..Request::default() })
    };
    let Outcome { executed, reason, .. } = run(OnHit::Stop);
    assert_eq!((executed, reason), (2 + 5 * 300_000, Reason::Breakpoint));
    let Outcome { latest_hit, reason, .. } = run(OnHit::Note);
    assert_eq!((latest_hit, reason), (Some(5 * 400_000), Reason::Syscall));
}
