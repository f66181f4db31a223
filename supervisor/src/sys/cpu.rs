//! The CPU's control registers.

use std::arch::x86_64::_xgetbv;
use std::io;

use syscalls::{Sysno, syscall};

use super::checked;

/// The option of `arch_prctl` that makes a thread's `cpuid` fault (with 0) or work (with 1).
pub const ARCH_SET_CPUID: u64 = 0x1012;

/// The state components that the kernel has enabled; none on a CPU without `xsave`.
pub fn xcr0() -> u64 {
    if !is_x86_feature_detected!("xsave") {
        return 0;
    }
    // SAFETY: the check above passes only where the kernel has enabled `xgetbv`.
    unsafe { _xgetbv(0) }
}

/// Whether the kernel lets programs use `wrfsbase` and its kin, as it does from Linux 5.9.
pub fn has_base_instructions() -> bool {
    const HWCAP2_FSGSBASE: u64 = 1 << 1;
    // SAFETY: this is glibc's signature, and any key is allowed. Unlike `rustix`, it reads the
    // vector on the stack, which whoever started this process may have cut down.
    unsafe extern "C" {
        safe fn getauxval(key: u64) -> u64;
    }
    getauxval(linux_raw_sys::auxvec::AT_HWCAP2.into()) & HWCAP2_FSGSBASE != 0
}

/// Succeeds if the CPU, the kernel and any sandbox let `cpuid` be made to fault.
pub fn probe_cpuid_faulting() -> io::Result<()> {
    // SAFETY: it takes no pointer, and asks for the setting that this thread has.
    checked(unsafe { syscall!(Sysno::arch_prctl, ARCH_SET_CPUID, 1) }).map(drop)
}
