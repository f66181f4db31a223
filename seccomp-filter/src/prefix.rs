//! What goes in front of each of the program's own filters, so that it spares Backspin's calls.
//!
//! The program can jump to any of Backspin's `syscall` instructions, so whatever is allowed here has to
//! be harmless in its hands. `docs/limits.md` lists it for users.

use linux_raw_sys::general as kernel;
use linux_raw_sys::ptrace::{AUDIT_ARCH_X86_64, SECCOMP_RET_ALLOW, SECCOMP_RET_TRACE};

use crate::assembler::Field::{ArgumentHigh, ArgumentLow};
use crate::assembler::{Assembler, Field, Label};
use crate::{INJECTED, Program};

/// With these, `rrpage`'s place is mapped after `exec`. Such a call replaces nothing, and gives zeros.
pub const IMAGE_PROTECTION: u32 = kernel::PROT_READ | kernel::PROT_EXEC;
pub const IMAGE_FLAGS: u32 =
    kernel::MAP_PRIVATE | kernel::MAP_ANONYMOUS | kernel::MAP_FIXED_NOREPLACE;

/// The filters are shown this for a call that the tracer has cancelled at its entry stop.
const NO_SYSCALL: u32 = u32::MAX;
const SYSTEM_CLOCKS: u32 = kernel::MAX_CLOCKS;

/// Where Backspin's memory is. The sites lie in the first 4 GiB of it.
pub struct Places {
    /// The start of all of it. Its length is a power of two, to which this is aligned.
    pub start: u64,
    pub length: u64,
    /// The end of the `syscall` instruction through which the supervisor injects calls.
    pub injected: u64,
    /// The ends of those at which `rrpage` makes calls of its own.
    pub own: [u64; 2],
}

/// A test of some bits of an argument.
#[derive(Clone, Copy)]
struct Has(Field, u32, u32);

const fn is(field: Field, value: u32) -> Has {
    Has(field, !0, value)
}

/// Any other id names a process or a device.
pub fn is_system_clock(id: u64) -> bool {
    (id as u32) < SYSTEM_CLOCKS
}

/// A call that this gives no verdict on runs into the instructions that are appended to it.
pub fn prefix(places: &Places) -> Program {
    let (high, low) = ((places.start >> 32) as u32, places.start as u32);
    let mut code = Assembler::default();
    let [own, anywhere, ask, allow, theirs] = [(); 5].map(|()| code.label());

    code.load(Field::Architecture);
    code.jump_unless_equal(AUDIT_ARCH_X86_64, theirs);
    code.load(Field::AddressHigh);
    code.jump_unless_equal(high, anywhere);
    code.load(Field::AddressLow);
    code.jump_if_equal(places.injected as u32, ask);
    code.jump_if_equal(places.own[0] as u32, own);
    code.jump_unless_equal(places.own[1] as u32, anywhere);

    code.bind(own);
    let in_own_memory = Has(ArgumentHigh(0), (!(places.length - 1) >> 32) as u32, high);
    let waits_or_wakes = Has(ArgumentLow(1), !kernel::FUTEX_WAKE, kernel::FUTEX_WAIT);
    let calls: [(u32, &[Has]); _] = [
        (kernel::__NR_getpid, &[]),
        (kernel::__NR_fstat, &[]),
        (kernel::__NR_sched_yield, &[]),
        (kernel::__NR_futex, &[in_own_memory, waits_or_wakes]),
        (kernel::__NR_poll, &[is(ArgumentLow(1), 1), is(ArgumentLow(2), 0)]),
        (kernel::__NR_fcntl, &[is(ArgumentLow(1), kernel::F_GETFL)]),
    ];
    allow_calls(&mut code, &calls, allow, theirs);

    // Tracing makes the kernel restart waits, and the rewritten vDSO makes real calls.
    code.bind(anywhere);
    let system_clock = Has(ArgumentLow(0), !(SYSTEM_CLOCKS - 1), 0);
    let maps_image = [
        is(ArgumentHigh(0), high),
        is(ArgumentLow(0), low),
        is(ArgumentLow(2), IMAGE_PROTECTION),
        is(ArgumentLow(3), IMAGE_FLAGS),
    ];
    let calls: [(u32, &[Has]); _] = [
        (NO_SYSCALL, &[]),
        (kernel::__NR_restart_syscall, &[]),
        (kernel::__NR_time, &[]),
        (kernel::__NR_gettimeofday, &[]),
        (kernel::__NR_getcpu, &[]),
        (kernel::__NR_clock_gettime, &[system_clock]),
        (kernel::__NR_clock_getres, &[system_clock]),
        (kernel::__NR_mmap, &maps_image),
    ];
    allow_calls(&mut code, &calls, allow, theirs);
    code.jump_always(theirs);

    // The tracer lets through only what it has asked for. Without one, the call fails.
    code.bind(ask);
    code.give(SECCOMP_RET_TRACE | INJECTED);
    code.bind(allow);
    code.give(SECCOMP_RET_ALLOW);
    // A filter starts with zero in its accumulator.
    code.bind(theirs);
    code.load_constant(0);
    code.finish()
}

/// Goes on at `allow` for one of the calls, at `otherwise` if its arguments differ, and at the next
/// instruction for any other number.
fn allow_calls(code: &mut Assembler, calls: &[(u32, &[Has])], allow: Label, otherwise: Label) {
    code.load(Field::Number);
    for (number, tests) in calls {
        if tests.is_empty() {
            code.jump_if_equal(*number, allow);
            continue;
        }
        let next = code.label();
        code.jump_unless_equal(*number, next);
        for Has(field, mask, value) in *tests {
            code.load(*field);
            if *mask != !0 {
                code.and(*mask);
            }
            code.jump_unless_equal(*value, otherwise);
        }
        code.jump_always(allow);
        code.bind(next);
    }
}
