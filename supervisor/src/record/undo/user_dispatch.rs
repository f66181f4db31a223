//! A thread's own Syscall User Dispatch. The kernel keeps one such setting for a thread, which the
//! recorder may need, and the program's would divert the recorder's calls too.

use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON};
use trace_format::syscalls::Args;
use trace_format::{Addr, Span};

#[derive(Clone, Copy)]
pub struct UserDispatch {
    /// `PR_SYS_DISPATCH_ON` spares the calls from `range`. The later inclusive mode spares all others.
    pub mode: u64,
    pub range: Span,
    /// The byte that switches it on and off, or null if it is always on.
    pub selector: Addr,
}

impl UserDispatch {
    /// Whether the selector decides about a `syscall` instruction that ends at `address`.
    pub fn covers(self, address: Addr) -> bool {
        let is_inside = address.0.wrapping_sub(self.range.start.0) < self.range.length;
        is_inside != (self.mode == u64::from(PR_SYS_DISPATCH_ON))
    }

    /// Those with which `prctl` sets it.
    pub fn arguments(self) -> Args {
        let Self { mode, range, selector } = self;
        [PR_SET_SYSCALL_USER_DISPATCH.into(), mode, range.start.0, range.length, selector.0, 0]
    }
}
