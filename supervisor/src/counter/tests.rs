//! The choice of event, and the perf plumbing with breakpoint events, which need no PMU.

use super::ALARM;
use super::hardware::{Flaw, Pmu};
use crate::executor::testing::Guest;
use crate::sys::perf::{Count, Event, Overflow};
use crate::tracee::{Resume, Signal, Stop};

#[test]
fn the_event_depends_on_the_model() {
    for (vendor, signature, event, flaw) in [
        (b"GenuineIntel", 0x0005_06e3, 0x01c4, None),
        (b"GenuineIntel", 0x0006_06a6, 0x11c4, Some(Flaw::CountsFirmware)),
        (b"GenuineIntel", 0x0005_06c9, 0x7ec4, None),
        (b"AuthenticAMD", 0x00a0_0f11, 0x00d1, Some(Flaw::SpeculativeLocks)),
    ] {
        assert_eq!(Pmu::of(vendor, signature).unwrap(), Pmu { event, flaw });
    }
    let piledriver = Pmu::of(b"AuthenticAMD", 0x0060_0f20).unwrap_err();
    assert!(piledriver.cause.ends_with("AuthenticAMD family 0x15 model 0x2"), "{piledriver}");
    assert!(Pmu::of(b"CentaurHauls", 0x0005_06e3).is_err());
}

/// `rbx` counts its laps. It traps after 500 and after 1,000.
const LAPS: &str = "
        xor ebx, ebx
    lap: inc rbx
        mov [rip + data], al
    middle: mov [rip + data], al
        cmp rbx, 500
        je 1f
        cmp rbx, 1000
        jne lap
    1:  int3
        jmp lap";

fn count_stores(guest: &Guest, overflow: Option<Overflow>) -> Count {
    if let Err(error) = Count::open(Event::Store(guest.symbol("data")), 0, None) {
        skip!("no breakpoint events here: {error}");
    }
    Count::open(Event::Store(guest.symbol("data")), guest.task.task().0, overflow).unwrap()
}

fn run(guest: &mut Guest) -> Stop {
    guest.task.run(Resume::Continue).unwrap()
}

#[test]
fn a_count_is_read_and_noted() {
    let mut guest = Guest::assemble(LAPS);
    let count = count_stores(&guest, None);
    let notes =
        count.note_at(Event::Execution(guest.symbol("middle")), guest.task.task().0).unwrap();
    assert_eq!((count.read().unwrap(), notes.last().unwrap()), (0, (0, 0)));
    // That many notes go round the ring several times.
    for laps in [500, 1000] {
        assert_eq!(run(&mut guest), Stop::Signal(Signal::SIGTRAP));
        assert_eq!(count.read().unwrap(), 2 * laps);
        assert_eq!(notes.last().unwrap(), (laps, 2 * laps - 1));
    }
}

#[test]
fn an_overflow_signals_the_counted_thread() {
    let mut guest = Guest::assemble(LAPS);
    let overflow = Overflow { period: 600, signal: ALARM.0 };
    let count = count_stores(&guest, Some(overflow));
    assert_eq!(run(&mut guest), Stop::Signal(ALARM));
    let stores = count.read().unwrap();
    assert!(stores >= 600 && (stores / 2).abs_diff(guest.registers().rbx) <= 1, "{stores}");
    drop(count);
    assert_eq!([run(&mut guest), run(&mut guest)], [Stop::Signal(Signal::SIGTRAP); 2]);
}
