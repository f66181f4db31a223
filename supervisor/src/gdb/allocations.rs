//! Memory that lldb allocates in the process, for the code and the data of its expressions.
//!
//! lldb keeps using it after the replay has moved. So it is held here, at addresses that programs
//! leave alone, and is put into each throwaway copy in which a function is called.

use anyhow::Result;
use trace_format::{Addr, Span};

use crate::debugger::Debugger;

const START: Addr = Addr(0x6bac_0000_0000);
const MAX_LENGTH: u64 = 64 << 20;

/// The contents of all allocations, which lie one after another from [`START`] on.
#[derive(Default)]
pub struct Allocations {
    bytes: Vec<u8>,
    /// How much of it the present copy has mapped.
    mapped: u64,
}

impl Allocations {
    pub fn allocate(&mut self, length: u64) -> Option<Addr> {
        let start = self.bytes.len() as u64;
        let end = start.checked_add(length).filter(|end| *end <= MAX_LENGTH)?;
        self.bytes.resize(Addr(end).page_up().0 as usize, 0);
        Some(START + start)
    }

    /// The bytes from `start` on, if that is in an allocation.
    pub fn at(&mut self, start: Addr) -> Option<&mut [u8]> {
        self.bytes.get_mut((start - START) as usize..).filter(|rest| !rest.is_empty())
    }

    pub fn put_into_copy(&mut self, debugger: &mut Debugger) -> Result<()> {
        let length = self.bytes.len() as u64;
        if length > self.mapped {
            debugger.map_in_copy(Span::between(START + self.mapped, START + length))?;
            self.mapped = length;
        }
        if length == 0 { Ok(()) } else { debugger.write_memory(START, &self.bytes) }
    }

    pub fn take_from_copy(&mut self, debugger: &Debugger) {
        debugger.read_memory(START, &mut self.bytes);
    }

    pub fn note_copy_gone(&mut self) {
        self.mapped = 0;
    }
}
