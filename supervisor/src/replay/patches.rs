//! Remembers where the recorder changed the program's code, so that the changes can be hidden.
//!
//! Code may be unmapped or overwritten at any time, so a patch counts only where its bytes still are.

use std::collections::BTreeMap;
use std::rc::Rc;

use trace_format::{Addr, Detour, Instruction, Span, TIME_STAMP_ROOM};

use crate::rewrite::INT3;
use crate::tracee::Memory;

#[derive(Clone, Default)]
pub struct Patches {
    /// By the address of the bytes that were replaced.
    sites: BTreeMap<Addr, Rc<Patch>>,
    /// By the address of the stub.
    stubs: BTreeMap<Addr, Rc<Patch>>,
}

struct Patch {
    address: Addr,
    original: Vec<u8>,
    replacement: Vec<u8>,
    stub: Option<Span>,
    /// Where the stub's end has room for replay's own code.
    room: Option<Addr>,
    /// Instructions in the stub, each with the one that it stands for.
    origins: Vec<(Addr, Addr)>,
}

impl Patch {
    fn is_in(&self, memory: &Memory) -> bool {
        let mut present = vec![0; self.replacement.len()];
        memory.peek(self.address, &mut present) == present.len() && present == self.replacement
    }

    fn covers_inside(&self, address: Addr) -> bool {
        (1..self.replacement.len() as u64).contains(&(address - self.address))
    }

    fn copy_of(&self, address: Addr) -> Option<Addr> {
        self.origins.iter().find(|(_, origin)| *origin == address).map(|(copy, _)| *copy)
    }
}

impl Patches {
    /// No detour reaches further from its jump.
    pub const MAX_LENGTH: usize = 128;

    pub fn add_detour(&mut self, detour: &Detour) {
        let before_room = detour.code.0.strip_suffix(&[INT3; TIME_STAMP_ROOM]);
        let patch = Rc::new(Patch {
            room: before_room.map(|code| detour.stub + code.len() as u64),
            address: detour.address,
            original: detour.original.0.into(),
            replacement: detour.jump.0.into(),
            stub: Some(Span { start: detour.stub, length: detour.code.0.len() as u64 }),
            origins: detour.origins.iter().map(|(copy, origin)| (copy, Addr(origin))).collect(),
        });
        self.sites.insert(detour.address, patch.clone());
        self.stubs.insert(detour.stub, patch);
    }

    /// Notes a trap over the first byte of the opcode `original`.
    pub fn add_trap(&mut self, address: Addr, original: Vec<u8>) {
        let replacement = [&[Instruction::CPUID_TRAP], &original[1..]].concat();
        let (stub, room, origins) = Default::default();
        let patch = Patch { address, original, replacement, stub, room, origins };
        self.sites.insert(address, patch.into());
    }

    pub fn has_stub_in(&self, span: Span) -> bool {
        self.stubs.range(span.start..span.end()).next().is_some()
    }

    /// For memory that has been unmapped, where other code may come to lie.
    pub fn forget_stubs_in(&mut self, span: Span) {
        self.stubs.retain(|stub, _| !span.contains(*stub));
        self.sites.retain(|_, patch| patch.stub.is_none_or(|stub| !span.contains(stub.start)));
    }

    /// The program's own instruction that the one at `address` is, or stands for.
    pub fn origin(&self, address: Addr) -> Addr {
        self.try_origin(address).unwrap_or(address)
    }

    /// False only for the last instructions of a stub, which enter `rrpage`.
    pub fn stands_for_program(&self, address: Addr) -> bool {
        self.try_origin(address).is_some()
    }

    fn try_origin(&self, address: Addr) -> Option<Addr> {
        match self.stubs.range(..=address).next_back() {
            Some((_, patch)) if patch.stub.is_some_and(|stub| stub.contains(address)) => {
                patch.origins.iter().find(|(copy, _)| *copy == address).map(|(_, origin)| *origin)
            }
            _ => Some(address),
        }
    }

    /// Where a thread at `address` can go on natively: in a stub, if a jump covers its instruction.
    pub fn runnable(&self, address: Addr, memory: &Memory) -> Addr {
        let covering =
            self.near(address, 1).find(|it| it.covers_inside(address) && it.is_in(memory));
        covering.and_then(|patch| patch.copy_of(address)).unwrap_or(address)
    }

    /// The copy of the instruction at `address` in a stub that has room, and that room.
    pub fn copy_and_room(&self, address: Addr) -> Option<(Addr, Addr)> {
        self.near(address, 1).find_map(|patch| patch.copy_of(address).zip(patch.room))
    }

    /// Every address at which the instruction at `address` may run natively.
    pub fn places_of(&self, address: Addr, memory: &Memory) -> Vec<Addr> {
        let copies = self.near(address, 1).filter_map(|patch| patch.copy_of(address));
        copies.chain([self.runnable(address, memory)]).collect()
    }

    /// Puts back the program's own bytes among those that were read at `address`.
    pub fn hide_all(&self, address: Addr, bytes: &mut [u8]) {
        self.near(address, bytes.len()).for_each(|patch| hide(patch, address, bytes));
    }

    /// Like [`Self::hide_all`], but it leaves the traps, so that a `cpuid` still stops the thread.
    pub fn hide_detours(&self, address: Addr, bytes: &mut [u8]) {
        let detours = self.near(address, bytes.len()).filter(|patch| patch.stub.is_some());
        detours.for_each(|patch| hide(patch, address, bytes));
    }

    /// The patches that may have to do with these bytes, the highest first.
    fn near(&self, address: Addr, length: usize) -> impl Iterator<Item = &Patch> + use<'_> {
        let from = Addr(address.0.saturating_sub(Self::MAX_LENGTH as u64));
        let to = Span { start: address, length: length as u64 }.end();
        self.sites.range(from..to).rev().map(|(_, patch)| &**patch)
    }
}

fn hide(patch: &Patch, address: Addr, bytes: &mut [u8]) {
    let (in_patch, in_bytes) =
        (address.0.saturating_sub(patch.address.0), patch.address.0.saturating_sub(address.0));
    let (Some(replacement), Some(bytes)) =
        (patch.replacement.get(in_patch as usize..), bytes.get_mut(in_bytes as usize..))
    else {
        return;
    };
    let length = replacement.len().min(bytes.len());
    if bytes[..length] == replacement[..length] {
        bytes[..length].copy_from_slice(&patch.original[in_patch as usize..][..length]);
    }
}
