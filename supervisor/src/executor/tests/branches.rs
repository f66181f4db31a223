//! The count of conditional branches.

use iced_x86::FlowControl;

use super::*;

#[test]
fn conditional_branches_are_counted_wherever_a_run_ends() {
    let mut guest = Guest::assemble(
        "lap: inc rbx
            test bl, 2
            jz 1f
            call leaf
        1:  mov ecx, 3
        2:  loop 2b
            jrcxz 3f
        3:  lea rdi, [rip + data]
            mov cl, 9
            rep stosb
            lea rax, [rip + lap]
            jmp rax
        leaf: jc leaf
            ret",
    );
    let mut native = guest.fork();
    // This leaves blocks that do not count.
    compare_with_stepping(&mut guest, &mut native, 200);

    let (mut random, mut expected) = (fastrand::Rng::with_seed(1), 7);
    guest.executor.count_from(crate::executor::Counted::Branches, expected);
    for _ in 0..20 {
        let length = random.u64(1..200);
        for _ in 0..length {
            let flow = native.next_instruction().flow_control();
            expected += u64::from(flow == FlowControl::ConditionalBranch);
            native.step();
        }
        guest = guest.fork();
        guest.run(budget(length));
        guest.assert_same_state(&native);
        assert_eq!(guest.executor.branches(), expected);
        assert_eq!(guest.task.read_value::<u64>(BRANCHES).unwrap(), expected);
    }
}
