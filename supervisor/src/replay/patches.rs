//! Remembers where the recorder changed the program's code, so that the changes can be hidden.
//!
//! Code may be unmapped or overwritten at any time, so a patch counts only where its bytes still are.

use std::collections::BTreeMap;
use std::rc::Rc;

use trace_format::{Addr, Detour, Instruction};

#[derive(Clone, Default)]
pub struct Patches {
    sites: BTreeMap<Addr, Rc<Patch>>,
    /// From an instruction in a stub to the one that it stands for.
    origins: BTreeMap<Addr, Addr>,
}

struct Patch {
    original: Vec<u8>,
    replacement: Vec<u8>,
}

impl Patches {
    /// No detour replaces more.
    pub const MAX_LENGTH: usize = 64;

    pub fn add_detour(&mut self, detour: &Detour) {
        let patch = Patch { original: detour.original.0.into(), replacement: detour.jump.0.into() };
        self.sites.insert(detour.address, patch.into());
        self.origins.extend(detour.origins.iter().map(|(stub, origin)| (stub, Addr(origin))));
    }

    pub fn add_cpuid_trap(&mut self, address: Addr) {
        let patch =
            Patch { original: vec![0x0f, 0xa2], replacement: vec![Instruction::CPUID_TRAP, 0xa2] };
        self.sites.insert(address, patch.into());
    }

    /// The program's own instruction that the one at `address` is, or stands for.
    pub fn origin(&self, address: Addr) -> Addr {
        self.origins.get(&address).copied().unwrap_or(address)
    }
}
