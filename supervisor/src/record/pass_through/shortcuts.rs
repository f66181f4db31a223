//! Spares the calls at rerouted sites their stop, once the trace has ended.
//!
//! The filter lets through nearly any call from the RR page. So each stub is pointed at a *shortcut* there,
//! which makes the call and jumps back to the stub's site. A signal that finds a thread in a shortcut first
//! moves it to that site, so that handlers and unwinders see only the program's code.

use std::collections::HashSet;
use std::io;

use rrpage::layout::{ENTRY, RR_PAGE};
use trace_format::{Addr, Span};

use crate::record::model::{SpaceId, Thread, Threads};
use crate::record::undo::UndoLog;
use crate::rewrite::{self, SYSCALL};
use crate::tracee::{Memory, Stopped};

/// Other threads may be running a stub as it is changed, so its target changes one byte at a time. The
/// higher byte comes first, and leads to the start of a block, where the call traps as before. The first
/// block is `rrpage`'s own.
const BLOCK: u64 = seccomp_filter::OWN_BYTES as u64;
const SHORTCUT: u64 = 16;
const ALL: Span = Span { start: RR_PAGE.start.offset(BLOCK), length: RR_PAGE.length - BLOCK };
/// `lea r11, [rcx - 2]; jmp r11`
const TRAP_AS_BEFORE: [u8; 7] = [0x4c, 0x8d, 0x59, 0xfe, 0x41, 0xff, 0xe3];
/// Where a shortcut has its site's address.
const RESUME_OFFSET: u64 = 4;

const _: () = assert!(ENTRY.0 & 0xffff == 0 && ALL.end().0 - ENTRY.0 <= 0xffff);

pub struct Shortcuts {
    done: HashSet<SpaceId>,
}

impl Shortcuts {
    pub fn except(spaces: impl Iterator<Item = SpaceId>) -> Self {
        Self { done: spaces.collect() }
    }

    /// For a released thread that has stopped at a call.
    pub fn make(&mut self, thread: &Thread, threads: &Threads, undo: &UndoLog) {
        let space = thread.space();
        if self.done.contains(&space.id) {
            return;
        }
        // A thread that is not released yet relies on a stop at its next call, unless it is in one.
        let running = threads.filter(|it| {
            it.shares_space_with(thread)
                && undo.get(it.task()).is_some()
                && it.call_in_kernel().is_none()
        });
        if running.iter().any(|it| !it.undo.is_restored()) {
            return running.iter().for_each(|it| it.undo.interrupt(it.task()));
        }
        self.done.insert(space.id);
        // Whatever step fails, the stubs still work.
        let _ = write_all(&space.memory, &space.stub_areas());
    }
}

fn write_all(memory: &Memory, areas: &[Span]) -> io::Result<()> {
    let places = (ALL.start.0..ALL.end().0).step_by(SHORTCUT as usize).map(Addr);
    let entries = areas.iter().flat_map(|area| {
        let mut bytes = vec![0; area.length as usize];
        let length = memory.peek(area.start, &mut bytes);
        rewrite::entries(area.start, &bytes[..length])
    });
    for (place, (target, resume)) in places.filter(|place| place.0 % BLOCK != 0).zip(entries) {
        // syscall; mov rcx, RESUME; jmp rcx
        let code = [&SYSCALL[..], &[0x48, 0xb9], &resume.0.to_le_bytes(), &[0xff, 0xe1]].concat();
        memory.poke(Addr(place.0 / BLOCK * BLOCK), &TRAP_AS_BEFORE)?;
        memory.poke(place, &code)?;
        let [low, high, ..] = place.0.to_le_bytes();
        memory.poke(target + 1, &[high])?;
        memory.poke(target, &[low])?;
    }
    Ok(())
}

/// Moves a thread that has stopped for a signal out of any shortcut, and says whether it was in one.
pub fn leave(stopped: &Stopped) -> io::Result<bool> {
    let mut registers = stopped.registers()?;
    let (ip, within) = (registers.ip(), registers.rip % SHORTCUT);
    if !ALL.contains(ip) || ip.0 % BLOCK < SHORTCUT {
        return Ok(false);
    }
    // A process that is no longer dumpable cannot be read. Its handler then sees the shortcut.
    let Ok(resume) = stopped.read_value::<u64>(ip - within + RESUME_OFFSET) else {
        return Ok(false);
    };
    (registers.rip, registers.rcx) = (if within == 0 { resume - 2 } else { resume }, resume);
    stopped.set_registers(&registers)?;
    // A sandbox's handler checks that the address of a trapped call is where the thread stands.
    let mut info = stopped.signal_info()?;
    if info.call_address() == Some(ip) {
        info.set_call_address(Addr(resume));
        stopped.set_signal_info(&info)?;
    }
    Ok(true)
}
