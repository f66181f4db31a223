//! What the supervisor remembers of a translated block: how to get from a stop inside it back to
//! the program's own state.

use trace_format::{Addr, Registers, Span};

use super::layout::Variables;
use crate::tracee::Gpr;

pub struct Block {
    /// The address of its first instruction in the program.
    pub start: Addr,
    /// The program's code that it was made from.
    pub sources: Vec<Span>,
    /// Its place in the cache, and the address there to which direct branches go.
    pub code: Span,
    pub entry: Addr,
    /// In order of address.
    pub marks: Vec<Mark>,
}

/// A place in the cache at which the thread can stop.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub at: Addr,
    pub role: Role,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Between two of the program's instructions.
    Boundary,
    /// Part of the way through one, at an access that may fault. The state is that before it.
    Inside,
    /// At a string instruction that repeats. `rcx` was saved before the first repetition.
    Repeating,
    /// At the load that tests whether an indirect branch's target exists.
    TargetCheck,
    /// At one of the executor's own `int3`s.
    Trap(Trap),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    /// The counter has run out, or the block has been retired.
    Leave,
    /// A direct branch to code that has no block yet.
    Link,
    /// An indirect branch to code that is not in the table.
    Miss,
    /// The program has changed the block's instructions.
    Stale,
    Probe,
    Breakpoint,
    /// The next instruction may touch watched memory.
    Suspect,
    Syscall,
    InPlace,
}

/// How the thread's state at a mark differs from the program's.
#[derive(Clone, Copy, Debug)]
pub struct State {
    pub ip: Ip,
    /// Instructions that are complete but not yet in the counter.
    pub uncounted: u8,
    /// A bit for each register whose value is among the saved ones.
    borrowed: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ip {
    At(Addr),
    /// In [`Variables::target`].
    Target,
}

impl State {
    pub fn new(ip: Ip, uncounted: u8) -> Self {
        Self { ip, uncounted, borrowed: 0 }
    }

    pub fn borrowing(self, registers: &[Gpr]) -> Self {
        let borrowed = registers.iter().fold(0, |bits, register| bits | 1 << *register as u16);
        Self { borrowed, ..self }
    }

    /// The program's registers, given the thread's.
    pub fn recover(self, mut registers: Registers, variables: &Variables) -> Registers {
        for register in Gpr::ALL {
            if self.borrowed & 1 << register as u16 != 0 {
                *register.field(&mut registers) = variables.saved[register as usize];
            }
        }
        registers.rip = match self.ip {
            Ip::At(address) => address.0,
            Ip::Target => variables.target,
        };
        registers
    }
}

impl Block {
    pub fn marks_at(&self, address: Addr) -> impl Iterator<Item = Mark> {
        let first = self.marks.partition_point(|mark| mark.at < address);
        self.marks[first..].iter().copied().take_while(move |mark| mark.at == address)
    }
}
