//! Traces that travel to another CPU, or to a release that cannot replay them.

use linux_raw_sys::errno::ENODEV;
use syscalls::Sysno;
use trace_format::{Addr, Bytes, Event, Point, XsaveComponent};

use super::{confined, edit, info, refusal_if, replay};
use crate::harness::{Finished, PATHS, Run, Sandbox, forge};

#[test]
fn a_level_is_all_that_the_program_sees_and_the_trace_needs() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("features", &["-Wl,-z,lazy"]);
    sandbox.add_guest("spin", &[]);
    let levels = [
        ("x86-64", "sse2; xcr0 0", 0, true),
        ("x86-64-v2", "sse2 sse4.2; xcr0 0", 7, is_x86_feature_detected!("sse4.2")),
        ("x86-64-v3", "sse2 sse4.2 avx2; xcr0 7", 17, is_x86_feature_detected!("avx2")),
    ];
    for (level, seen, needed, is_here) in levels {
        if !is_here {
            skip!("this CPU is below {level}");
        }
        let options = ["--cpu", level, "-o", level];
        let recorded = sandbox.record(&options, &["sh", "-ec", "./features; ./spin"]).succeeds();
        assert!(recorded.stdout.starts_with(&format!("features {seen}; hwcap2 0\n")), "{recorded}");
        replay(&sandbox, level).succeeds().prints_the_same_as(&recorded);
        let cpu = &info(&sandbox, level)["cpu"];
        assert!(cpu["level"] == level && cpu["needs"].as_array().unwrap().len() == needed, "{cpu}");
    }
}

fn without_cpuid_faulting(sandbox: &Sandbox, arguments: &[&str]) -> Finished {
    const ARCH_SET_CPUID: u32 = 0x1012;
    let refusal = refusal_if(Sysno::arch_prctl, ENODEV, 0, !0, ARCH_SET_CPUID);
    confined(sandbox, &[refusal], &["backspin"]).args(arguments).run().succeeds()
}

fn is_bound_to_a_core(sandbox: &Sandbox) -> bool {
    sandbox.backspin(&["dump"]).run().succeeds().stdout.contains("bound to core")
}

#[test]
fn generated_cpuid_is_recorded_with_faulting_and_replays_without() {
    let sandbox = Sandbox::new();
    ["confine", "generated_cpuid"].into_iter().for_each(|guest| sandbox.add_guest(guest, &[]));
    if !sandbox.backspin(&["doctor"]).run().stdout.contains("ok       CPUID faulting") {
        skip!("this machine lacks CPUID faulting");
    }
    for options in PATHS {
        let recorded = sandbox.record(options, &["./generated_cpuid"]).succeeds();
        assert_eq!(recorded.stdout.matches("rdrand 0").count(), 10, "{recorded}");
        assert!(!is_bound_to_a_core(&sandbox));
        without_cpuid_faulting(&sandbox, &["replay", "-a"]).prints_the_same_as(&recorded);
    }
}

#[test]
fn generated_cpuid_binds_a_trace_to_a_core_without_faulting() {
    let sandbox = Sandbox::new();
    ["confine", "generated_cpuid"].into_iter().for_each(|guest| sandbox.add_guest(guest, &[]));
    for options in PATHS {
        let arguments = [&["record"], options, &["./generated_cpuid"]].concat();
        let recorded = without_cpuid_faulting(&sandbox, &arguments);
        assert!(is_bound_to_a_core(&sandbox));
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
    }
    let report = without_cpuid_faulting(&sandbox, &["doctor"]);
    assert!(report.stdout.contains("absent   CPUID faulting"), "{report}");
}

#[test]
fn missing_features_are_named_before_anything_runs() {
    let sandbox = Sandbox::new();
    let recorded = sandbox.record(&["-o", "trace"], &["echo", "hello"]).succeeds();
    edit(&sandbox, "trace/events", |file| {
        forge::header(file, |header| {
            // No CPU has both Xeon Phi's extensions and Bulldozer's.
            for leaf in &mut header.needs.features {
                match (leaf.leaf, leaf.subleaf) {
                    (7, 0) => leaf.values[1] |= 1 << 27,
                    (0x8000_0001, _) => leaf.values[2] |= 1 << 11,
                    _ => {}
                }
            }
        })
    });
    let refused = replay(&sandbox, "trace").exits_with(69).complains_of(&["--cpu"]);
    let is_named = refused.stderr.contains("avx512er") || refused.stderr.contains("xop");
    assert!(is_named && refused.stdout.is_empty(), "{refused}");
    let forced = sandbox.backspin(&["replay", "-a", "--ignore-cpu", "trace"]).run();
    forced.succeeds().prints_the_same_as(&recorded);
}

/// Rewrites a trace as if its CPU had one more component, ahead of all the others.
#[test]
fn another_layout_of_the_vector_registers_replays() {
    const START: usize = 576;
    const EXTRA: XsaveComponent = XsaveComponent { bit: 40, offset: START as u32, size: 128 };
    let shifted = |area: Bytes| {
        let mut area = area.0.to_vec();
        area.resize(area.len().max(START), 0);
        area[512 + usize::from(EXTRA.bit) / 8] |= 1 << (EXTRA.bit % 8);
        area.splice(START..START, [0xff; EXTRA.size as usize]);
        Bytes(area.leak())
    };
    let sandbox = Sandbox::new();
    sandbox.add_guest("spin", &[]);
    let recorded = sandbox.record(&["-o", "trace"], &["./spin"]).succeeds();
    edit(&sandbox, "trace/events", |file| {
        forge::header(file, |header| {
            let cpu = &mut header.cpu;
            cpu.xsave_components.iter_mut().for_each(|it| it.offset += EXTRA.size);
            cpu.xsave_components.push(EXTRA).unwrap();
            cpu.xcr0 |= 1 << EXTRA.bit;
        });
        forge::events(file, |event| match event {
            Event::SetRegisters { extended, .. } | Event::Point(Point { extended, .. })
                if !extended.0.is_empty() =>
            {
                *extended = shifted(*extended)
            }
            _ => {}
        });
    });
    replay(&sandbox, "trace").succeeds().prints_the_same_as(&recorded);
}

#[test]
fn a_trace_for_another_layout_of_memory_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.record(&["-o", "trace"], &["true"]).succeeds();
    edit(&sandbox, "trace/events", |file| forge::header(file, |it| it.entry = Addr(0x7000_0000)));
    replay(&sandbox, "trace").exits_with(65).complains_of(&["release"]);
}
