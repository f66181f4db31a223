//! Reads what the program's dynamic loader knows: its libraries, and their thread-local storage.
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
        const E_PHOFF: u64 = 0x20;
        const E_PHNUM: u64 = 0x38;
        let (name, base) = (self.address_of(PT_INTERP)?, Addr(self.auxiliary(AT_BASE)?));
        let (table, count) = (base + self.read(base + E_PHOFF)?, self.read::<u16>(base + E_PHNUM)?);
        let dynamic = base + self.segment_in(table, count.into(), PT_DYNAMIC)?.address;
        Some(Library { name, namespace: Addr::NULL, link_map: Addr::NULL, bias: base.0, dynamic })
    }

    pub fn vdso(&self) -> Option<Addr> {
        self.auxiliary(AT_SYSINFO_EHDR).map(Addr)
    }

    /// Where a thread keeps the executable's thread-local variables. The ABI puts them last before
    /// the thread pointer.
    pub fn executable_tls(&self, thread_pointer: Addr) -> Option<Addr> {
        let tls = self.segment(PT_TLS)?;
        let padding = tls.address.wrapping_add(tls.size).wrapping_neg() % tls.alignment.max(1);
        Some(thread_pointer - tls.size - padding)
    }

    /// Where a thread keeps a library's, under glibc. `module_field` is glibc's description, for
    /// debuggers, of where a link map holds the library's index in each thread's vector.
    pub fn library_tls(
        &self,
        thread_pointer: Addr,
        link_map: Addr,
        module_field: Addr,
    ) -> Option<Addr> {
        const UNALLOCATED: [u64; 2] = [0, u64::MAX];
        let [_bits, _count, offset] = self.read::<[u32; 3]>(module_field)?;
        let module = self.read::<u64>(link_map + offset.into())?;
        let vector = Addr(self.read(thread_pointer + 8)?);
        let length = self.read::<u64>(vector - 16)?;
        let block = self.read::<u64>(vector + module.checked_mul(16)?)?;
        ((1..=length).contains(&module) && !UNALLOCATED.contains(&block)).then_some(Addr(block))
    }

    fn auxiliary(&self, key: u32) -> Option<u64> {
        auxiliary_value(&self.0.auxv(), key)
    }

    fn segment(&self, kind: u32) -> Option<Segment> {
        self.segment_in(Addr(self.auxiliary(AT_PHDR)?), self.auxiliary(AT_PHNUM)?, kind)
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

    fn read<T: FromBytes + IntoBytes>(&self, address: Addr) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.0.read_memory(address, value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    pub fn string(&self, address: Addr) -> Vec<u8> {
        let mut bytes = [0; MAX_PATH];
        let length = self.0.read_memory(address, &mut bytes);
        bytes[..length].iter().copied().take_while(|byte| *byte != 0).collect()
    }
}
