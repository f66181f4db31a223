//! The architecture. Its registers depend on the CPU, so their table is made at run time.

use std::num::NonZeroUsize;

use gdbstub::arch::{Arch, RegId, Registers};

use crate::gdb::registers::{RIP, RegisterNumber};

pub enum X86_64 {}

impl Arch for X86_64 {
    type Usize = u64;
    type Registers = RegisterValues;
    type BreakpointKind = usize;
    type RegId = RegisterNumber;
}

impl RegId for RegisterNumber {
    fn from_raw_id(number: usize) -> Option<(Self, Option<NonZeroUsize>)> {
        Some((Self(number), None))
    }

    fn to_raw_id(&self) -> Option<usize> {
        Some(self.0)
    }
}

/// The bytes of each register, in the order of the table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegisterValues(pub Vec<Vec<u8>>);

impl Registers for RegisterValues {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0.get(RIP).and_then(|rip| rip.first_chunk()).map_or(0, |rip| u64::from_le_bytes(*rip))
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        self.0.iter().flatten().copied().map(Some).for_each(write_byte);
    }

    /// Only the table knows where each register ends, so the bytes are kept in one piece.
    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.0 = vec![bytes.to_vec()];
        Ok(())
    }
}
