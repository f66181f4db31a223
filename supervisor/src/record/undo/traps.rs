//! The instructions of one address space whose first byte the recorder has replaced with `hlt`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

use trace_format::{Addr, HLT, Span};

use crate::tracee::Memory;

/// The first two bytes of each such instruction. The fast path unmaps code unseen, so the second
/// tells a trap from whatever has come to lie at its address since.
#[derive(Clone, Default)]
pub struct Traps(RefCell<BTreeMap<Addr, [u8; 2]>>);

impl Traps {
    /// Comes before the trap is written.
    pub fn note(&self, address: Addr, original: [u8; 2]) {
        self.0.borrow_mut().insert(address, original);
    }

    /// Puts the first byte back. The trap stays noted, as it may be written again.
    pub fn lift(&self, memory: &Memory, address: Addr) -> io::Result<()> {
        self.0
            .borrow()
            .get(&address)
            .map_or(Ok(()), |original| memory.poke(address, &original[..1]))
    }

    /// The byte that a trap has replaced.
    pub fn original(&self, address: Addr) -> Option<u8> {
        self.0.borrow().get(&address).map(|original| original[0])
    }

    /// For code that is no longer there.
    pub fn forget(&self, range: Span) {
        self.0.borrow_mut().extract_if(range.start..range.end(), |_, _| true).for_each(drop);
    }

    /// The traps stay noted, since a fork that was under way has copied them.
    pub fn lift_all(&self, memory: &Memory) -> io::Result<()> {
        // From the top down, so that a trap which is another's second byte is gone by then.
        for (address, [first, second]) in self.0.borrow().iter().rev() {
            let mut code = [0; 2];
            if memory.peek(*address, &mut code) == code.len() && code == [HLT, *second] {
                memory.poke(*address, &[*first])?;
            }
        }
        Ok(())
    }
}
