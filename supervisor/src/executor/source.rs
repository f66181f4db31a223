//! Reading the program's code.

use std::collections::HashMap;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE};
use trace_format::{Addr, PAGE_SIZE, Span};

use crate::procfs::maps::Mapping;
use crate::tracee::Memory;

/// Given bytes that were read from an address, puts back those that detours replaced.
pub type Overlay<'a> = &'a dyn Fn(Addr, &mut [u8]);

pub const MAX_INSTRUCTION_LENGTH: usize = 15;

/// A mapping from which code may run.
#[derive(Clone, Copy)]
pub struct Executable {
    pub range: Span,
    /// Whether the program's own stores can change it, which no event would announce.
    volatile: bool,
}

impl Executable {
    pub fn among(mappings: &[Mapping], may_change: &dyn Fn(&Mapping) -> bool) -> Vec<Self> {
        let writable = |mapping: &Mapping| mapping.protection & PROT_WRITE != 0;
        let written_elsewhere = |inode| {
            mappings.iter().any(|other| other.shared && writable(other) && other.inode == inode)
        };
        let executable = mappings.iter().filter(|mapping| mapping.protection & PROT_EXEC != 0);
        executable
            .map(|mapping| Self {
                range: mapping.range,
                volatile: writable(mapping)
                    || mapping.shared
                    || written_elsewhere(mapping.inode)
                    || may_change(mapping),
            })
            .collect()
    }
}

/// One of the program's instructions.
#[derive(Clone, Copy)]
pub struct Fetched {
    pub instruction: Instruction,
    original: [u8; MAX_INSTRUCTION_LENGTH],
    /// What memory holds in its place, where that can change at any time.
    volatile: Option<[u8; MAX_INSTRUCTION_LENGTH]>,
}

impl Fetched {
    pub fn address(&self) -> Addr {
        Addr(self.instruction.ip())
    }

    pub fn next(&self) -> Addr {
        Addr(self.instruction.next_ip())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.original[..self.instruction.len()]
    }

    pub fn volatile_bytes(&self) -> Option<&[u8]> {
        self.volatile.as_ref().map(|bytes| &bytes[..self.instruction.len()])
    }
}

struct Page {
    original: Vec<u8>,
    volatile: Option<Vec<u8>>,
}

/// The program's code, for as long as the task stays stopped.
pub struct Source<'a> {
    memory: &'a Memory,
    overlay: Option<Overlay<'a>>,
    executable: Vec<Executable>,
    pages: HashMap<Addr, Option<Page>>,
}

impl<'a> Source<'a> {
    pub fn new(memory: &'a Memory, overlay: Option<Overlay<'a>>, known: &[Executable]) -> Self {
        Self { memory, overlay, executable: known.to_vec(), pages: HashMap::new() }
    }

    /// Fails for an instruction that is unknown, ambiguous, or not wholly in executable memory.
    pub fn fetch(&mut self, address: Addr) -> Option<Fetched> {
        let mut original = [0; MAX_INSTRUCTION_LENGTH];
        let (mut present, mut volatile, mut length) = (original, false, 0);
        while length < MAX_INSTRUCTION_LENGTH {
            let next = address + length as u64;
            let Some(page) = self.page(next.page_down()) else { break };
            let start = (next - next.page_down()) as usize;
            let count = (PAGE_SIZE as usize - start).min(MAX_INSTRUCTION_LENGTH - length);
            let (from, to) = (start..start + count, length..length + count);
            original[to.clone()].copy_from_slice(&page.original[from.clone()]);
            present[to].copy_from_slice(&page.volatile.as_ref().unwrap_or(&page.original)[from]);
            volatile |= page.volatile.is_some();
            length += count;
        }
        let decode =
            |options| Decoder::with_ip(64, &original[..length], address.0, options).decode();
        let instruction = decode(DecoderOptions::NONE);
        // An operand-size prefix on a branch means one thing to Intel and another to AMD.
        let is_branch = instruction.flow_control() != FlowControl::Next;
        if is_branch && decode(DecoderOptions::AMD).code() != instruction.code() {
            return None;
        }
        let volatile = volatile.then_some(present);
        (!instruction.is_invalid()).then_some(Fetched { instruction, original, volatile })
    }

    fn page(&mut self, address: Addr) -> Option<&Page> {
        let read = || {
            let mapping = self.executable.iter().find(|mapping| mapping.range.contains(address))?;
            let mut original = vec![0; PAGE_SIZE as usize];
            if self.memory.peek(address, &mut original) < original.len() {
                return None;
            }
            let volatile = mapping.volatile.then(|| original.clone());
            if let Some(overlay) = self.overlay {
                overlay(address, &mut original);
            }
            Some(Page { original, volatile })
        };
        self.pages.entry(address).or_insert_with(read).as_ref()
    }
}
