//! The instructions that the recorder runs for a thread.

use serde::{Deserialize, Serialize};

/// An instruction that faults while recording, so that its result can be logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Instruction {
    Rdtsc,
    Rdtscp,
    Cpuid,
    /// Only under `record --cpu`.
    Xgetbv,
    /// Any other, such as `rdrand`. The event leaves the thread where it is, and `SetRegisters` follows.
    Other,
    /// The `pause` or short branch of a loop that waits, which takes the thread this many bytes on.
    Spin(i16),
}

/// One byte that faults in any program, and so makes a trap of the instruction that it starts.
pub const HLT: u8 = 0xf4;

/// The stub of an `rdtsc` or `rdtscp` ends with this many `int3`, which replay may use as it likes.
pub const TIME_STAMP_ROOM: usize = 37;

impl Instruction {
    /// What the recorder writes over the first byte of a `cpuid` or `xgetbv`.
    pub const CPUID_TRAP: u8 = HLT;

    /// The instruction that `code` starts with, if it is one of these.
    pub fn decode(code: &[u8]) -> Option<Self> {
        match code {
            [0x0f | Self::CPUID_TRAP, 0xa2, ..] => Some(Self::Cpuid),
            [0x0f | Self::CPUID_TRAP, 0x01, 0xd0, ..] => Some(Self::Xgetbv),
            [0x0f, ..] => Self::decode_time_stamp(code),
            _ => None,
        }
    }

    /// The `rdtsc` or `rdtscp` that `code` starts with, where that is known to be one's place. Its first
    /// byte may be a trap.
    #[inline]
    pub fn decode_time_stamp(code: &[u8]) -> Option<Self> {
        match code {
            [0x0f | HLT, 0x31, ..] => Some(Self::Rdtsc),
            [0x0f | HLT, 0x01, 0xf9, ..] => Some(Self::Rdtscp),
            _ => None,
        }
    }

    /// What running it adds to `rip`, with wrapping.
    pub fn length(self) -> u64 {
        match self {
            Self::Rdtsc | Self::Cpuid => 2,
            Self::Rdtscp | Self::Xgetbv => 3,
            Self::Other => 0,
            Self::Spin(distance) => distance as u64,
        }
    }

    /// The [`Self::Spin`] that these two bytes are for a thread with these flags.
    pub fn spin([opcode, distance]: [u8; 2], eflags: u64) -> Self {
        let is_taken = opcode & 0xf0 == 0x70 && condition_holds(opcode, eflags);
        Self::Spin(2 + if is_taken { (distance as i8).into() } else { 0 })
    }
}

/// For the condition in the low four bits of an opcode such as that of `jcc`.
pub fn condition_holds(opcode: u8, eflags: u64) -> bool {
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|bit| eflags >> bit & 1 != 0);
    let less = sign != overflow;
    // The conditions come in pairs, of which the second is the first's opposite.
    let firsts = [overflow, carry, zero, carry || zero, sign, parity, less, less || zero];
    firsts[usize::from(opcode >> 1 & 7)] == opcode.is_multiple_of(2)
}
