//! The code of one address space that the recorder has rewritten or added. Only a detach takes it back,
//! as that needs every thread to stand still.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

use trace_format::{Addr, Span};

use crate::tracee::Memory;

#[derive(Clone, Default)]
pub struct Patches {
    /// The program's bytes, and the recorder's.
    rewritten: RefCell<BTreeMap<Addr, [Box<[u8]>; 2]>>,
    stub_areas: RefCell<Vec<Span>>,
    /// The instructions in stubs, each with the address of the one that it stands for.
    origins: RefCell<BTreeMap<Addr, Addr>>,
}

impl Patches {
    /// Comes before `code` is written.
    pub fn note(&self, memory: &Memory, address: Addr, code: &[u8]) {
        let original = read(memory, address, code.len());
        if original != code {
            self.rewritten.borrow_mut().insert(address, [original.into(), code.into()]);
        }
    }

    pub fn note_stub_area(&self, area: Span) {
        self.stub_areas.borrow_mut().push(area);
    }

    pub fn note_origins(&self, origins: &[[u64; 2]]) {
        self.origins
            .borrow_mut()
            .extend(origins.iter().map(|[copy, origin]| (Addr(*copy), Addr(*origin))));
    }

    /// Where a thread at `address` in a stub can go on once the code has been restored.
    pub fn origin(&self, address: Addr) -> Option<Addr> {
        self.origins.borrow().get(&address).copied()
    }

    pub fn stub_areas(&self) -> Vec<Span> {
        self.stub_areas.borrow().clone()
    }

    /// For code that is no longer there.
    pub fn forget(&self, range: Span) {
        self.rewritten
            .borrow_mut()
            .extract_if(range.start..range.end(), |_, _| true)
            .for_each(drop);
        self.origins.borrow_mut().extract_if(range.start..range.end(), |_, _| true).for_each(drop);
        self.stub_areas.borrow_mut().retain(|area| !area.overlaps(range));
    }

    /// Puts the program's bytes back. A patch of several instructions does what the program's own did,
    /// and stays if a thread may yet resume at an address for which `is_occupied` holds.
    pub fn restore(&self, memory: &Memory, is_occupied: impl Fn(Span) -> bool) -> io::Result<()> {
        const JUMP: u8 = 0xe9;
        for (address, [original, code]) in self.rewritten.borrow().iter() {
            let inside = Span::between(*address + 1, *address + code.len() as u64);
            if read(memory, *address, code.len()) == **code
                && (code[0] == JUMP || !is_occupied(inside))
            {
                memory.poke(*address, original)?;
            }
        }
        Ok(())
    }
}

fn read(memory: &Memory, address: Addr, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let length = memory.peek(address, &mut bytes);
    bytes.truncate(length);
    bytes
}
