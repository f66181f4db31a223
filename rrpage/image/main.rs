//! The root of the image: `rrpage`, and the little that compiled code expects of a C library.
#![no_std]
#![no_main]

use rrpage as _;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it only raises SIGILL, which the supervisor reports as a fault in `rrpage`.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}

core::arch::global_asm!(include_str!("memory.s"));
