//! A thread's general registers.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Addr;
use crate::digest::digest_weighted;

/// The kernel's `user_regs_struct`.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(C)]
pub struct Registers {
    pub r15: u64,
    pub r14: u64,
    pub r13: u64,
    pub r12: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub r11: u64,
    pub r10: u64,
    pub r9: u64,
    pub r8: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub orig_rax: u64,
    pub rip: u64,
    pub cs: u64,
    pub eflags: u64,
    pub rsp: u64,
    pub ss: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    pub ds: u64,
    pub es: u64,
    pub fs: u64,
    pub gs: u64,
}

impl Registers {
    /// The `orig_rax` of a thread that is in no syscall.
    pub const NO_SYSCALL: u64 = u64::MAX;
    /// The `cs` of 64-bit code.
    pub const CODE_64: u64 = 0x33;
    pub const TRAP_FLAG: u64 = 1 << 8;
    const RESUME_FLAG: u64 = 1 << 16;

    pub fn ip(&self) -> Addr {
        Addr(self.rip)
    }

    /// Whether the thread has made a far call into 32-bit code.
    pub fn is_in_32_bit_code(&self) -> bool {
        self.cs == 0x23
    }

    #[inline]
    pub fn syscall_args(&self) -> [u64; 6] {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9]
    }

    pub fn set_syscall_args(&mut self, args: [u64; 6]) {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9] = args;
    }

    /// These registers without the traces that stopping a thread leaves in them.
    pub fn normalized(mut self) -> Self {
        self.orig_rax = Self::NO_SYSCALL;
        self.eflags &= !(Self::TRAP_FLAG | Self::RESUME_FLAG);
        self
    }

    /// Sums up a thread at a syscall. It leaves out `rax`, `rcx` and `r11`, which the instruction
    /// overwrites, and the flags, some of which are undefined and differ between CPUs.
    #[inline(always)]
    pub fn digest_at_syscall(&self) -> u32 {
        digest_weighted([
            self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9, self.rbx, self.rbp, self.r12,
            self.r13, self.r14, self.r15, self.rsp,
        ])
    }
}
