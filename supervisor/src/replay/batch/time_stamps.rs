//! Lets `rrpage` play the `rdtsc` of a stub, which would otherwise trap.
//!
//! Such a stub ends with room for a way into `rrpage`. For the length of a batch, a short jump to that
//! replaces the stub's copy of the instruction. Nothing else ever sees the jump, or a thread on that way.

use std::io;

use rrpage::layout::ENTRY;
use rrpage::replay::AT_TIME_STAMP;
use trace_format::{Addr, Event, Instruction, Registers, TIME_STAMP_ROOM};

use crate::replay::patches::Patches;
use crate::rewrite::{INT3, jump_to_entry};
use crate::tracee::Memory;

/// `mov rax, rcx; mov rdx, r11`. The instruction overwrites the first two, and `ENTRY` needs the others.
const SAVE: [u8; 6] = [0x48, 0x89, 0xc8, 0x4c, 0x89, 0xda];

#[derive(Clone, Copy)]
pub struct Site {
    address: Addr,
    kind: Instruction,
    copy: Addr,
    /// The room begins with `address`, for the player to check, and then comes the code.
    way: Addr,
}

impl Site {
    /// Where the event's instruction has a stub with that room.
    pub fn of(event: &Event, patches: &Patches) -> Option<Self> {
        let Event::Instruction { kind, address, .. } = *event else { return None };
        matches!(kind, Instruction::Rdtsc | Instruction::Rdtscp).then_some(())?;
        let (copy, room) = patches.copy_and_room(address)?;
        let way = room + size_of::<Addr>() as u64;
        i8::try_from(way - copy).is_ok().then_some(Self { address, kind, copy, way })
    }

    pub fn is_for(&self, event: &Event) -> bool {
        matches!(*event, Event::Instruction { kind, address, .. } if (kind, address) == (self.kind, self.address))
    }

    /// Leaves alone whatever is not the instruction, such as a breakpoint.
    pub fn divert(self, memory: &Memory) -> io::Result<Option<Diverted>> {
        let mut code = [0; 3];
        memory.peek(self.copy, &mut code);
        if Instruction::decode_time_stamp(&code) != Some(self.kind) {
            return Ok(None);
        }
        let way: [&[u8]; 5] = [
            &self.address.0.to_le_bytes(),
            &SAVE,
            &[0x48, 0xb9], // mov rcx, ...
            &(self.copy.0 | AT_TIME_STAMP).to_le_bytes(),
            &jump_to_entry(),
        ];
        debug_assert_eq!(way.concat().len(), TIME_STAMP_ROOM);
        memory.poke(self.room(), &way.concat())?;
        memory.poke(self.copy, &self.jump())?;
        Ok(Some(Diverted { site: self, original: [code[0], code[1]] }))
    }

    fn room(&self) -> Addr {
        self.way - size_of::<Addr>() as u64
    }

    fn jump(&self) -> [u8; 2] {
        [0xeb, (self.way - self.copy - 2) as u8]
    }
}

pub struct Diverted {
    site: Site,
    original: [u8; 2],
}

impl Diverted {
    /// The batch may have unmapped the stub.
    pub fn undo(&self, memory: &Memory) -> io::Result<()> {
        let mut code = [0; 2];
        memory.peek(self.site.copy, &mut code);
        if code != self.site.jump() {
            return Ok(());
        }
        memory.poke(self.site.room(), &[INT3; TIME_STAMP_ROOM])?;
        memory.poke(self.site.copy, &self.original)
    }

    /// Leaves a thread as the trap would have: before the instruction, or after it in the program's own code.
    pub fn correct(&self, registers: &mut Registers) {
        let Site { address, kind, copy, way } = self.site;
        let on_way = match registers.ip() {
            ENTRY if registers.rcx == copy.0 | AT_TIME_STAMP => SAVE.len() as u64,
            ip => ip - way,
        };
        if on_way < (TIME_STAMP_ROOM - size_of::<Addr>()) as u64 {
            registers.rip = copy.0;
            if on_way >= SAVE.len() as u64 {
                (registers.rcx, registers.r11) = (registers.rax, registers.rdx);
            }
        } else if registers.ip() == copy + kind.length() {
            registers.rip = address.0 + kind.length();
        }
    }
}
