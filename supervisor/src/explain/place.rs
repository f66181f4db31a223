//! Where a value can be, and what those places hold while a thread stands still.

use std::arch::x86_64::__cpuid_count;
use std::fmt;

use anyhow::Result;
use iced_x86::{Instruction, Register};
use trace_format::{Addr, Registers, Span, ThreadId};

use crate::debugger::{Debugger, ExtendedState, Gpr};

/// One byte of a thread's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// A whole general or vector register, and an offset into it.
    Register(Register, usize),
    Memory(Addr),
    /// The flag that this bit of `iced_x86::RflagsBits` stands for, or any of several.
    Flags(u32),
}

impl Cell {
    /// A byte of any part of a register.
    pub fn of(part: Register, index: usize) -> Self {
        let is_high = matches!(part, Register::AH | Register::BH | Register::CH | Register::DH);
        Self::Register(part.full_register(), index + usize::from(is_high))
    }

    pub fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Register(register, offset) => Self::Register(register, offset + bytes),
            Self::Memory(address) => Self::Memory(address + bytes as u64),
            flags => flags,
        }
    }

    /// How far this lies beyond `start`, if it is in the same register or also in memory.
    pub fn beyond(self, start: Self) -> Option<usize> {
        match (self, start) {
            (Self::Register(a, at), Self::Register(b, from)) if a == b => at.checked_sub(from),
            (Self::Memory(at), Self::Memory(from)) => Some(at.0.checked_sub(from.0)? as usize),
            _ => None,
        }
    }
}

/// Up to eight bytes in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub start: Cell,
    pub size: usize,
}

impl Place {
    pub fn new(start: Cell, size: usize) -> Self {
        Self { start, size: size.clamp(1, 8) }
    }

    pub fn register(part: Register) -> Self {
        Self::new(Cell::of(part, 0), part.size())
    }

    pub fn memory(address: Addr, size: usize) -> Self {
        Self::new(Cell::Memory(address), size)
    }

    /// A general register, by the name of all of it or of a part, such as `eax`.
    pub fn named(name: &str) -> Option<Self> {
        let mut general = Register::values().filter(|register| register.is_gpr());
        general.find(|it| format!("{it:?}").eq_ignore_ascii_case(name)).map(Self::register)
    }

    /// What it holds now, for a thread.
    pub fn value_in(self, debugger: &Debugger, thread: ThreadId) -> Result<Option<u64>> {
        Ok(State::of(debugger, thread)?.read(self))
    }

    pub fn span(self) -> Option<Span> {
        match self.start {
            Cell::Memory(start) => Some(Span { start, length: self.size as u64 }),
            _ => None,
        }
    }

    /// Those of this place's `value` that are in a part of it.
    pub fn part_of(self, value: u64, part: Self) -> u64 {
        let shift = part.start.beyond(self.start).unwrap_or(0).min(7);
        value >> (8 * shift) & u64::MAX >> (64 - 8 * part.size)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.start {
            Cell::Register(register, _) => f.write_str(&format!("{register:?}").to_lowercase()),
            Cell::Memory(address) => write!(f, "[{address}]"),
            Cell::Flags(_) => f.write_str("the flags"),
        }
    }
}

/// A thread at the present moment.
pub struct State<'a> {
    pub registers: Registers,
    extended: ExtendedState,
    debugger: &'a Debugger,
}

impl<'a> State<'a> {
    pub fn of(debugger: &'a Debugger, thread: ThreadId) -> Result<Self> {
        let (registers, extended) = (debugger.registers(thread)?, debugger.extended_state(thread)?);
        Ok(Self { registers, extended, debugger })
    }

    /// The flags have no value that could be compared, and read as zero.
    pub fn read(&self, place: Place) -> Option<u64> {
        let mut bytes = [0; 8];
        let wanted = &mut bytes[..place.size];
        match place.start {
            Cell::Flags(_) => {}
            Cell::Memory(address) => {
                (self.debugger.read_memory(address, wanted) == place.size).then_some(())?;
            }
            Cell::Register(register, offset) => {
                let whole = match Gpr::containing(register) {
                    Some(gpr) => gpr.get(self.registers).to_le_bytes().to_vec(),
                    None if register.is_zmm() => {
                        self.extended.vector_register(register.number()).into()
                    }
                    None => return None,
                };
                wanted.copy_from_slice(whole.get(offset..offset + place.size)?);
            }
        }
        Some(u64::from_le_bytes(bytes))
    }

    /// What a register adds to an address.
    pub fn term(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.registers.fs_base),
            Register::GS => Some(self.registers.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr() => self.read(Place::register(register)),
            _ => None,
        }
    }

    /// The address of an instruction's memory operand.
    pub fn address(&self, instruction: &Instruction, operand: u32) -> Option<Addr> {
        instruction.virtual_address(operand, 0, |register, _, _| self.term(register)).map(Addr)
    }

    /// One of AVX-512's mask registers.
    pub fn mask(&self, register: Register) -> Option<u64> {
        let start = __cpuid_count(0xd, 5).ebx as usize + 8 * register.number();
        Some(u64::from_le_bytes(*self.extended.area().get(start..)?.first_chunk()?))
    }
}
