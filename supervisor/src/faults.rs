//! Fault injection, with which the tests show that a program outlives the recorder's failures.
//!
//! Every request to a tracee, every read of `/proc` and every logged event is a *fallible
//! operation*. In a debug build, `BACKSPIN_FAULT=fail:N` makes the Nth of a recording return an
//! error, and `panic:N` makes it panic. A release build has none of this.

use std::cell::Cell;
use std::io;

#[derive(Clone, Copy)]
enum Fault {
    Fail,
    Panic,
}

#[derive(Clone, Copy, Default)]
struct Plan {
    is_counting: bool,
    operations: u64,
    fault: Option<(Fault, u64)>,
}

thread_local!(static PLAN: Cell<Plan> = Cell::default());

/// Starts to count this thread's operations.
pub fn begin() {
    let fault = std::env::var("BACKSPIN_FAULT").ok().and_then(|text| {
        let (kind, number) = text.split_once(':')?;
        Some((if kind == "panic" { Fault::Panic } else { Fault::Fail }, number.parse().ok()?))
    });
    PLAN.set(Plan { is_counting: true, operations: 0, fault });
}

/// Stops counting, and says how many operations there were.
pub fn end() -> u64 {
    PLAN.take().operations
}

/// Comes before a fallible operation.
#[inline]
pub fn check() -> io::Result<()> {
    if !cfg!(debug_assertions) || !PLAN.get().is_counting {
        return Ok(());
    }
    let plan = Plan { operations: PLAN.get().operations + 1, ..PLAN.get() };
    PLAN.set(plan);
    match plan.fault.filter(|(_, number)| *number == plan.operations) {
        None => Ok(()),
        Some((Fault::Fail, _)) => Err(io::Error::other("an injected fault")),
        Some((Fault::Panic, _)) => panic!("an injected fault"),
    }
}

/// Counts `steps` as one operation. It is for steps of which only the tracee's death can fail a
/// later one once the first has succeeded.
#[inline]
pub fn as_one<T>(steps: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    check()?;
    uncounted(steps)
}

/// For the handling of a failure, and for hints, which nothing depends on.
#[inline]
pub fn uncounted<T>(steps: impl FnOnce() -> T) -> T {
    if !cfg!(debug_assertions) {
        return steps();
    }
    let plan = PLAN.take();
    let result = steps();
    PLAN.set(plan);
    result
}
