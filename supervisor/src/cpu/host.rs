//! Describes this machine's CPU for a trace's header.

use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use trace_format::{Cpu, CpuidLeaf, XsaveComponent, digest_bytes};
use zerocopy::IntoBytes;

use crate::sys;
use crate::sys::affinity::Pinned;

pub const EXTENDED: u32 = 0x8000_0000;
pub const XSAVE: u32 = 0xd;
const FEATURE_LEAVES: [(u32, u32); 6] =
    [(1, 0), (7, 0), (7, 1), (XSAVE, 1), (EXTENDED + 1, 0), (EXTENDED + 8, 0)];
/// The size of an `fxsave` area, which is all there is without `xsave`.
const LEGACY_AREA: u32 = 512;

pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let result = __cpuid_count(leaf, subleaf);
    [result.eax, result.ebx, result.ecx, result.edx]
}

/// A digest of what `cpuid` says on `core`, its id included; `None` if that core is out of reach.
pub fn core_identity(core: usize) -> Option<u32> {
    let pinned = Pinned::to(core);
    let answers = || FEATURE_LEAVES.map(|(leaf, subleaf)| cpuid(leaf, subleaf));
    pinned.succeeded().then(|| digest_bytes(answers().as_bytes()))
}

pub fn this_cpu() -> Cpu {
    let [last_basic, ebx, ecx, edx] = cpuid(0, 0);
    let [last_extended, ..] = cpuid(EXTENDED, 0);
    let features = FEATURE_LEAVES
        .into_iter()
        .filter(|(leaf, _)| *leaf <= last_basic || (EXTENDED..=last_extended).contains(leaf))
        .map(|(leaf, subleaf)| CpuidLeaf { leaf, subleaf, values: cpuid(leaf, subleaf) });
    let xcr0 = sys::cpu::xcr0();
    let components = (2..64).filter(|bit| xcr0 >> bit & 1 != 0).map(|bit: u8| {
        let [size, offset, ..] = cpuid(XSAVE, bit.into());
        XsaveComponent { bit, offset, size }
    });
    Cpu {
        vendor: zerocopy::transmute!([ebx, edx, ecx]),
        features: features.collect(),
        xcr0,
        xsave_size: if xcr0 == 0 { LEGACY_AREA } else { cpuid(XSAVE, 0)[1] },
        xsave_components: components.collect(),
    }
}

/// A hypervisor makes `cpuid` slow, so this is asked once.
static FEATURES: LazyLock<[u32; 4]> = LazyLock::new(|| cpuid(7, 0));

pub fn has_rdpid() -> bool {
    FEATURES[2] & 1 << 22 != 0
}

/// Whether it has RTM, or accepts that and aborts every transaction.
pub fn has_xbegin() -> bool {
    (FEATURES[1] | FEATURES[3]) & 1 << 11 != 0
}

/// Whether every instruction stores the same bytes here as it did on `recorded`, padding included.
pub fn stores_the_same_bytes(recorded: &Cpu) -> bool {
    /// Without it, an AMD CPU forgets the last x87 instruction whenever the kernel switches tasks.
    const XSAVE_ERROR_POINTERS: u32 = 1 << 2;
    let leaf = |cpu: &Cpu, leaf| cpu.features.iter().find(|it| it.leaf == leaf).map(|it| it.values);
    let model = |cpu: &Cpu| (cpu.vendor, leaf(cpu, 1).map(|[eax, ..]| eax), cpu.xcr0);
    let here = this_cpu();
    let keeps_x87_pointers = here.vendor == *b"GenuineIntel"
        || leaf(&here, EXTENDED + 8).is_some_and(|[_, ebx, ..]| ebx & XSAVE_ERROR_POINTERS != 0);
    keeps_x87_pointers && model(&here) == model(recorded)
}
