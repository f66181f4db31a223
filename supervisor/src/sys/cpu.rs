//! The CPU's control registers.

use std::arch::x86_64::_xgetbv;

/// The state components that the kernel has enabled; none on a CPU without `xsave`.
pub fn xcr0() -> u64 {
    if !is_x86_feature_detected!("xsave") {
        return 0;
    }
    // SAFETY: the check above passes only where the kernel has enabled `xgetbv`.
    unsafe { _xgetbv(0) }
}
