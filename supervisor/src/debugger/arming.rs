//! Puts traps into a task just before it runs, and takes them out when it stops.
//!
//! So neither a checkpoint nor the client ever sees one. The four debug registers go to the
//! watchpoints first, and then to breakpoints, since they leave the program's memory as it is.
//! Further breakpoints are `int3` instructions, where the code is still what the client meant and
//! the program cannot write to it. Where none of this can be done, the thread runs under the
//! executor, which checks for traps in translated code.

use std::io;
use std::sync::OnceLock;

use blake3::Hash;
use trace_format::{Addr, HLT};

use super::traps::{ADDRESS_REGISTERS, Traps, USER_SPACE_END};
use crate::executor::{Access, Watchpoint};
use crate::replay::AddressSpace;
use crate::tracee::{Stopped, Task};

const INT3: u8 = 0xcc;

const DEBUG_STATUS: usize = 6;
const DEBUG_CONTROL: usize = 7;

/// The breakpoints of a native run, in an address space that no checkpoint shares.
#[derive(Default)]
pub struct InsertedBreakpoints {
    /// These are for [`DebugRegisters`] to hold.
    pub in_registers: Vec<Addr>,
    /// Each `int3`, with the byte that it replaced.
    in_memory: Vec<(Addr, u8)>,
}

impl InsertedBreakpoints {
    /// Fails if some breakpoint can be neither in one of `registers` nor an `int3`.
    pub fn new(traps: &Traps, space: &AddressSpace, registers: usize) -> Option<Self> {
        let host = space.host_to_read();
        let mut places: Vec<(Addr, u8, Addr)> = Vec::new();
        for &breakpoint in traps.breakpoints() {
            for place in space.places_of(breakpoint) {
                let mut byte = [0];
                let is_new = !places.iter().any(|(known, ..)| *known == place);
                if is_new && host.memory().peek(place, &mut byte) > 0 {
                    (place < USER_SPACE_END).then_some(())?;
                    places.push((place, byte[0], breakpoint));
                }
            }
        }
        if places.len() > registers {
            // The replayer looks for a `hlt` to tell whether a `cpuid` traps.
            let can_take_int3 = |&(place, byte, breakpoint): &(Addr, u8, Addr)| {
                traps.allows_int3(breakpoint, space)
                    && ![INT3, HLT].contains(&byte)
                    && host.task().write(place, &[byte]).is_err()
            };
            // Among the rest, the lowest addresses get registers. Those are the program's own code,
            // and the highest are the C library's and the loader's, which no program reads.
            let (able, unable): (Vec<_>, Vec<_>) = places.into_iter().partition(can_take_int3);
            (unable.len() <= registers).then_some(())?;
            places = [unable, able].concat();
        }
        let (first, rest) = places.split_at(registers.min(places.len()));
        let in_registers = first.iter().map(|(place, ..)| *place).collect();
        let mut inserted = Self { in_registers, in_memory: Vec::new() };
        for &(place, byte, _) in rest {
            if host.memory().poke(place, &[INT3]).is_err() {
                let _ = inserted.remove(space);
                return None;
            }
            inserted.in_memory.push((place, byte));
        }
        Some(inserted)
    }

    pub fn changes_memory(&self) -> bool {
        !self.in_memory.is_empty()
    }

    pub fn has_int3_at(&self, place: Addr) -> bool {
        self.in_memory.iter().any(|(inserted, _)| *inserted == place)
    }

    pub fn remove(self, space: &AddressSpace) -> io::Result<()> {
        let memory = space.host_to_read().memory();
        self.in_memory.into_iter().try_for_each(|(place, byte)| memory.poke(place, &[byte]))
    }
}

/// A task's debug registers, which hold the watchpoints if they can, until [`Self::disarm`].
pub struct DebugRegisters<'a> {
    traps: &'a Traps,
    task: Task,
    is_armed: bool,
    /// What each watchpoint's memory held at first, if there are several to choose between.
    values: Vec<Hash>,
}

impl<'a> DebugRegisters<'a> {
    /// How many are left for breakpoints. It is none where the kernel offers no debug registers.
    pub fn spare(traps: &Traps, stopped: &Stopped) -> usize {
        static ARE_OFFERED: OnceLock<bool> = OnceLock::new();
        match ARE_OFFERED.get_or_init(|| stopped.set_debug_register(0, 0).is_ok()) {
            true => ADDRESS_REGISTERS.saturating_sub(traps.registers().count()),
            false => 0,
        }
    }

    pub fn arm(traps: &'a Traps, breakpoints: &[Addr], stopped: &Stopped) -> io::Result<Self> {
        let task = stopped.task();
        let values = if traps.watchpoints().len() > 1 { traps.values(task) } else { Vec::new() };
        let watched =
            traps.registers().take_while(|_| !traps.need_executor()).map(|(piece, owner)| {
                let access = if owner.access == Access::Write { 0b01 } else { 0b11 };
                (piece.start, access | [0b00, 0b01, 0b11, 0b10][piece.length.ilog2() as usize] << 2)
            });
        let mut control = 0;
        let executed = breakpoints.iter().map(|address| (*address, 0));
        for (register, (address, kind)) in watched.chain(executed).enumerate() {
            stopped.set_debug_register(register, address.0)?;
            control |= 1 << (2 * register) | kind << (16 + 4 * register);
        }
        if control != 0 {
            stopped.set_debug_register(DEBUG_CONTROL, control)?;
        }
        Ok(Self { traps, task, is_armed: control != 0, values })
    }

    /// The watchpoints that the executor has to check.
    pub fn rest(&self) -> &'a [Watchpoint] {
        if self.traps.need_executor() { self.traps.watchpoints() } else { &[] }
    }

    /// Which debug registers have just gone off, a bit for each.
    pub fn status(stopped: &Stopped) -> io::Result<u8> {
        Ok(stopped.debug_register(DEBUG_STATUS)? as u8 & 0xf)
    }

    /// The watchpoint behind a [`Self::status`], unless only a breakpoint is.
    pub fn watchpoint_for(&self, status: u8) -> Option<Watchpoint> {
        let all = self.traps.registers().enumerate();
        let hits = all.filter(|(register, _)| status >> register & 1 != 0);
        let hit = self.traps.one_to_report(hits.map(|(_, (_, watchpoint))| watchpoint))?;
        Some(self.best_to_report(hit))
    }

    /// The watchpoint to report when an instruction has set off `hit`, and perhaps others. A stop
    /// names only one, and a client may run on if that one's value is the same, so one whose value has
    /// changed is preferred.
    pub fn best_to_report(&self, hit: Watchpoint) -> Watchpoint {
        self.traps.changed_since(&self.values, self.task).unwrap_or(self.traps.owner_of(hit))
    }

    pub fn disarm(&self, stopped: &Stopped) {
        if self.is_armed {
            let _ = stopped.set_debug_register(DEBUG_CONTROL, 0);
        }
    }
}
