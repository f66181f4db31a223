//! Real programs.

use std::path::Path;

use super::*;

/// Follows a real program from syscall to syscall, until its second `getppid`.
fn follow(program: &str, arguments: &[&str], watchpoints: &[Watchpoint]) {
    let mut guest = Guest::start(Path::new(program), arguments);
    let mut random = fastrand::Rng::with_seed(2);
    let mut stepped = 0;
    loop {
        let mut native = guest.fork();
        let mut reason = Reason::Budget;
        while reason == Reason::Budget {
            if stepped < 20 {
                let mut stepping = guest.fork();
                compare_with_stepping(&mut guest, &mut stepping, random.u64(1..1000));
                stepped += 1;
            }
            reason = guest.run(Request { watchpoints, ..budget(random.u64(1..3_000_000)) }).reason;
        }
        assert_eq!(reason, Reason::Syscall);
        native.run_natively_to_syscall();
        let ours = guest.registers();
        let theirs = trace_format::Registers { rcx: ours.rcx, r11: ours.r11, ..native.registers() };
        native.task.set_registers(&theirs).unwrap();
        guest.assert_same_state(&native);
        if ours.rax == Sysno::getppid as u64 {
            return;
        }
        guest.make_syscall();
    }
}

#[test]
fn perl_runs_as_it_does_natively_with_its_accesses_checked() {
    let work = r#"my %h; $h{sprintf("%x", $_ * 7919 % 1000)} .= sqrt($_) for 1..30000;
                  my $n = grep { /(\d)\1/ } sort values %h;"#;
    let script = format!("getppid; {work}; getppid");
    // Every access passes the filter, and none is in this range.
    let range = Span { start: Addr(0), length: 1 << 16 };
    follow("/usr/bin/perl", &["-e", &script], &[Watchpoint { range, access: Access::ReadOrWrite }]);
}

#[test]
fn python_runs_as_it_does_natively() {
    let work = "sorted({str(n ** 0.5 * 7919).encode().hex(): n ** 20 for n in range(9000)})";
    follow(
        "/usr/bin/python3",
        &["-Sc", &format!("from posix import *; getppid(); {work}; getppid()")],
        &[],
    );
}
