//! Reads what the program's dynamic loader knows: above all, its libraries.
//!
//! All of it is the program's memory, which may hold anything: every walk is bounded.

use std::collections::HashSet;

use linux_raw_sys::auxvec::{AT_BASE, AT_PHDR, AT_PHNUM, AT_SYSINFO_EHDR};
use object::elf::{DT_DEBUG, DT_NULL, PT_DYNAMIC, PT_INTERP, PT_PHDR, PT_TLS};
use trace_format::Addr;
use zerocopy::{FromBytes, IntoBytes};

use crate::debugger::{Debugger, auxiliary_value};

const MAX_ENTRIES: u64 = 1 << 16;
const MAX_LINKS: usize = 1 << 13;
const MAX_PATH: usize = 4096;

/// One entry of the loader's list.
pub struct Library {
    /// Where its name is, as a C string.
    pub name: Addr,
    /// The `r_debug` that heads its list.
    pub namespace: Addr,
    pub link_map: Addr,
    pub bias: u64,
    pub dynamic: Addr,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: u64,
    address: u64,
    physical_address: u64,
    file_size: u64,
    size: u64,
    alignment: u64,
}

pub struct Loader<'a>(pub &'a Debugger);

impl Loader<'_> {
    /// The executable, then its libraries. It is empty until the loader has run. Where the loader
    /// was run as the program, only its symbol `_r_debug` leads to the list.
    pub fn link_maps(&self, r_debug: Option<Addr>) -> Vec<Library> {
        let mut libraries = Vec::new();
        let mut seen = HashSet::new();
        let mut is_new = |it: Addr| !it.is_null() && seen.insert(it) && seen.len() <= MAX_LINKS;
        let mut namespace = self.first_namespace().or(r_debug).unwrap_or_default();
        while is_new(namespace)
            && let Some([version, first]) = self.read::<[u64; 2]>(namespace)
        {
            let mut link_map = Addr(first);
            while is_new(link_map)
                && let Some([bias, name, dynamic, next]) = self.read::<[u64; 4]>(link_map)
            {
                let (name, dynamic) = (Addr(name), Addr(dynamic));
                libraries.push(Library { name, namespace, link_map, bias, dynamic });
                link_map = Addr(next);
            }
            // From version 2 on, `r_next` leads to the namespaces that `dlmopen` made.
            let next = self.read(namespace + 40).filter(|_| version as u32 >= 2);
            namespace = Addr(next.unwrap_or_default());
        }
        libraries
    }

    /// The loader leaves the address of its `r_debug` in the executable's `DT_DEBUG`.
    fn first_namespace(&self) -> Option<Addr> {
        let dynamic = self.address_of(PT_DYNAMIC)?;
        let [_, debug] = (0..MAX_ENTRIES)
            .map_while(|index| self.read::<[u64; 2]>(dynamic + 16 * index))
            .take_while(|[tag, _]| *tag != u64::from(DT_NULL))
            .find(|[tag, _]| *tag == u64::from(DT_DEBUG))?;
        Some(Addr(debug))
    }

    /// The name that the executable gives its loader, and where that is mapped.
    pub fn interpreter(&self) -> Option<(Vec<u8>, Addr)> {
        let name = self.address_of(PT_INTERP)?;
        Some((self.string(name), Addr(self.auxiliary(AT_BASE)?)))
    }

    /// An entry for the loader, which is not in its own list until it has run for a while.
    pub fn own_entry(&self) -> Option<Library> {
        let (name, base) = (self.address_of(PT_INTERP)?, Addr(self.auxiliary(AT_BASE)?));
        let dynamic = base + self.segment_of(base, PT_DYNAMIC)?.address;
        Some(Library { name, namespace: Addr::NULL, link_map: Addr::NULL, bias: base.0, dynamic })
    }

    pub fn vdso(&self) -> Option<Addr> {
        self.auxiliary(AT_SYSINFO_EHDR).map(Addr)
    }

    /// The size, the address and the alignment of the executable's thread-local variables.
    pub fn executable_tls(&self) -> Option<(u64, u64, u64)> {
        self.segment(PT_TLS).map(|tls| (tls.size, tls.address, tls.alignment))
    }

    /// Whether the library whose ELF header is at `base` has thread-local variables.
    pub fn has_tls(&self, base: Addr) -> bool {
        self.segment_of(base, PT_TLS).is_some_and(|tls| tls.size > 0)
    }

    fn auxiliary(&self, key: u32) -> Option<u64> {
        auxiliary_value(&self.0.auxv(), key)
    }

    fn segment(&self, kind: u32) -> Option<Segment> {
        self.segment_in(Addr(self.auxiliary(AT_PHDR)?), self.auxiliary(AT_PHNUM)?, kind)
    }

    fn segment_of(&self, header: Addr, kind: u32) -> Option<Segment> {
        const E_PHOFF: u64 = 0x20;
        const E_PHNUM: u64 = 0x38;
        let count = self.read::<u16>(header + E_PHNUM)?;
        self.segment_in(header + self.read(header + E_PHOFF)?, count.into(), kind)
    }

    fn segment_in(&self, table: Addr, count: u64, kind: u32) -> Option<Segment> {
        (0..count.min(MAX_ENTRIES))
            .map_while(|index| self.read::<Segment>(table + index * size_of::<Segment>() as u64))
            .find(|segment| segment.kind == kind)
    }

    fn address_of(&self, kind: u32) -> Option<Addr> {
        let bias = Addr(self.auxiliary(AT_PHDR)?) - self.segment(PT_PHDR)?.address;
        Some(bias + self.segment(kind)?.address)
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: Addr) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.0.read_memory(address, value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    pub fn string(&self, address: Addr) -> Vec<u8> {
        let mut bytes = [0; MAX_PATH];
        let length = self.0.read_memory(address, &mut bytes);
        bytes[..length].iter().copied().take_while(|byte| *byte != 0).collect()
    }
}
