//! The instructions of one address space whose first byte the recorder has replaced with `hlt`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

use trace_format::{Addr, HLT, Instruction, Span};

use super::patches::Patches;
use crate::tracee::Memory;

/// The first two bytes of each such instruction. The fast path unmaps code unseen, so the second
/// tells a trap from whatever has come to lie at its address since.
#[derive(Clone, Default)]
pub struct Traps {
    all: RefCell<BTreeMap<Addr, [u8; 2]>>,
    patches: Patches,
    /// For each stub that is not safe in parallel, as one that counts laps, the byte that makes it plain.
    switches: RefCell<BTreeMap<Addr, u8>>,
}

impl Traps {
    /// The other changes to the same address space's code.
    pub fn patches(&self) -> &Patches {
        &self.patches
    }

    /// Comes before the trap is written.
    pub fn note(&self, address: Addr, original: [u8; 2]) {
        self.all.borrow_mut().insert(address, original);
    }

    /// Comes before the stub can be reached.
    pub fn note_switch(&self, address: Addr, off: u8) {
        self.switches.borrow_mut().insert(address, off);
    }

    /// Puts the first byte back. The trap stays noted, as it may be written again.
    pub fn lift(&self, memory: &Memory, address: Addr) -> io::Result<()> {
        self.all
            .borrow()
            .get(&address)
            .map_or(Ok(()), |original| memory.poke(address, &original[..1]))
    }

    /// The byte that a trap has replaced.
    pub fn original(&self, address: Addr) -> Option<u8> {
        self.all.borrow().get(&address).map(|original| original[0])
    }

    /// In order of address.
    pub fn within(&self, range: Span) -> Vec<(Addr, [u8; 2])> {
        self.all.borrow().range(range.start..range.end()).map(|(at, code)| (*at, *code)).collect()
    }

    /// Puts the first byte back in each trapped `rdtsc` among some code, and returns where those are. The
    /// bytes alone would not tell one from a `hlt` of the program's before an `xor`.
    pub fn hide_time_stamps(&self, start: Addr, code: &mut [u8]) -> Vec<Addr> {
        let noted = self.within(Span { start, length: code.len() as u64 }).into_iter();
        let hidden = noted.filter(|(address, [first, _])| {
            let code = &mut code[(*address - start) as usize..];
            let is_trap =
                [*first, code[0]] == [0x0f, HLT] && Instruction::decode_time_stamp(code).is_some();
            code[0] = if is_trap { *first } else { code[0] };
            is_trap
        });
        hidden.map(|(address, _)| address).collect()
    }

    /// For code that is no longer there.
    pub fn forget(&self, range: Span) {
        self.patches.forget(range);
        self.switches.borrow_mut().retain(|address, _| !range.contains(*address));
        self.all.borrow_mut().extract_if(range.start..range.end(), |_, _| true).for_each(drop);
    }

    /// The traps stay noted, since a fork that was under way has copied them.
    pub fn lift_all(&self, memory: &Memory) -> io::Result<()> {
        self.switches
            .borrow()
            .iter()
            .try_for_each(|(address, off)| memory.poke(*address, &[*off]))?;
        // From the top down, so that a trap which is another's second byte is gone by then.
        for (address, [first, second]) in self.all.borrow().iter().rev() {
            let mut code = [0; 2];
            if memory.peek(*address, &mut code) == code.len() && code == [HLT, *second] {
                memory.poke(*address, &[*first])?;
            }
        }
        Ok(())
    }
}
