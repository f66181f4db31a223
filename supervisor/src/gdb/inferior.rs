//! What a client believes about one process. gdb calls a process that it debugs an *inferior*.

use std::cell::RefCell;

use trace_format::{Addr, ObjectId};

use super::breakpoints::Breakpoints;
use super::symbols::Symbols;
use super::threads::KnownThreads;

#[derive(Default)]
pub struct Inferior {
    pub breakpoints: Breakpoints,
    pub symbols: Symbols,
    pub threads: KnownThreads,
    /// The loader's list when gdb last read it: the address of each link map, and of its library.
    pub libraries: RefCell<Option<Vec<(Addr, Addr)>>>,
}

impl Inferior {
    /// What gdb believes of a child that this process has just made.
    pub fn fork(&self) -> Self {
        Self {
            breakpoints: self.breakpoints.inherited(),
            symbols: self.symbols.clone(),
            threads: KnownThreads::default(),
            libraries: self.libraries.clone(),
        }
    }
}

/// A process that gdb holds on to while another is debugged. gdb believes that it stands still.
pub struct HeldInferior {
    pub pid: i32,
    /// The program that gdb last knew it to run.
    pub executable: ObjectId,
    pub inferior: Inferior,
}
