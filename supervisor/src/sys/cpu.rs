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

/// Whether the kernel lets programs use `wrfsbase` and its kin, as it does from Linux 5.9.
pub fn has_base_instructions() -> bool {
    const HWCAP2_FSGSBASE: usize = 1 << 1;
    rustix::param::linux_hwcap().1 & HWCAP2_FSGSBASE != 0
}
