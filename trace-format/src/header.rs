//! The first chunk of a trace: what was recorded, when, and on which CPU.

use serde::{Deserialize, Serialize};

use crate::{Addr, Bytes, Span};

/// Readers ignore whatever follows the fields that they know, so add new ones at the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header<'a> {
    /// The release of Backspin that wrote the trace.
    pub recorder: &'a str,
    /// Each argument, followed by a zero byte; cut at [`crate::MAX_PAYLOAD`].
    pub command: Bytes<'a>,
    /// When recording began, in nanoseconds since 1970.
    pub started: u64,
    pub cpu: Cpu,
    /// The name of the level that `record --cpu` chose, if any.
    pub level: Option<&'a str>,
    pub needs: Needs,
    /// Where the stubs of [`crate::Detour`]s jump to in place of a syscall.
    pub entry: Addr,
    /// Addresses that the program never had, which a replayer may use. `entry` is among them.
    pub reserved: Span,
}

/// The CPU as the program was shown it, which is all that it can rely on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    pub features: heapless::Vec<CpuidLeaf, 32>,
    pub xcr0: u64,
}

/// The recording machine's CPU as it really is, with nothing hidden.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub vendor: [u8; 12],
    /// The `cpuid` leaves that name the model and list its features.
    pub features: heapless::Vec<CpuidLeaf, 32>,
    /// Zero on a CPU without `xsave`.
    pub xcr0: u64,
    /// The size of an `xsave` area in the standard layout.
    pub xsave_size: u32,
    /// The components of XCR0 from AVX on. The first two lie in the legacy region.
    pub xsave_components: heapless::Vec<XsaveComponent, 62>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuidLeaf {
    pub leaf: u32,
    pub subleaf: u32,
    /// `eax`, `ebx`, `ecx` and `edx`.
    pub values: [u32; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct XsaveComponent {
    /// Its bit in XCR0.
    pub bit: u8,
    pub offset: u32,
    pub size: u32,
}
