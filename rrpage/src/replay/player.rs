//! The loop over a batch's events.
//!
//! The supervisor has checked that no event names `rrpage`'s own memory and that the output fits.
//! An access to memory that the program lacks faults, which ends the batch at that event.
#![allow(unsafe_code)]

use core::arch::global_asm;
use core::sync::atomic::{Ordering, compiler_fence};
use core::{ptr, slice};

use trace_format::{Addr, Call, Event, Registers, digest_bytes, digest_wide};

use super::shared::{
    AT_TIME_STAMP, CONTROL, Control, EVENTS, OUTPUT, Slot, enter_syscall, extended_area,
};
use super::tap::{self, Direction};
use super::tapper::Tapper;
use super::{mappings, switch};

const SHARED: *mut Control = CONTROL.start.0 as *mut Control;

struct Player {
    slots: &'static mut [Slot],
    /// The slot that events belong to.
    current: usize,
    loaded: usize,
    output: *mut u8,
    tap: Option<Direction>,
    tapper: Tapper,
}

global_asm!(
    ".pushsection .rr.text, \"ax\"",
    ".globl rr_replay_batch",
    "rr_replay_batch:",
    "    call {play}",
    "    jmp rr_doorbell",
    ".popsection",
    play = sym play,
);

/// # Safety
/// Only `rr_replay_batch` calls it, once the supervisor has laid out a batch.
unsafe extern "C" fn play() {
    // SAFETY: the supervisor wrote that many slots and bytes, and changes neither during the batch.
    let (slots, events) = unsafe {
        (
            slice::from_raw_parts_mut(SHARED.add(1).cast(), (*SHARED).threads as usize),
            slice::from_raw_parts(EVENTS.start.0 as *const u8, (*SHARED).length as usize),
        )
    };
    // SAFETY: the control block is mapped.
    let (tap, tapper) =
        (Direction::from_word(unsafe { (*SHARED).tap }), Tapper { event: 0, length: 0 });
    let mut player =
        Player { slots, current: 0, loaded: 0, output: OUTPUT.start.0 as *mut u8, tap, tapper };
    let mut rest = events;
    while let Some(event) = Event::take(&mut rest) {
        let end = (events.len() - rest.len()) as u64;
        // SAFETY: the control block is mapped; the read is volatile since the supervisor writes it.
        let length = unsafe { ptr::read_volatile(&raw const (*SHARED).length) };
        if end > length || player.apply(&event).is_none() {
            return;
        }
        compiler_fence(Ordering::SeqCst);
        // SAFETY: the control block is mapped, and nothing holds a reference to it.
        unsafe { ((*SHARED).done, (*SHARED).tapped) = (end, player.tapper.length) };
        player.tapper.event += 1;
        compiler_fence(Ordering::SeqCst);
    }
}

impl Player {
    #[inline]
    fn apply(&mut self, event: &Event) -> Option<()> {
        match *event {
            Event::Switch(thread) => {
                self.current = self.slots.iter().position(|slot| slot.thread == thread.0.into())?;
            }
            Event::Enter(ref call) => {
                self.load()?;
                let registers = &mut self.slots.get_mut(self.current)?.registers;
                // SAFETY: this is the player, and the thread was just loaded.
                unsafe { switch::run(registers) };
                return accept(call, registers);
            }
            Event::Instruction { kind, address, values } => {
                self.load()?;
                let registers = &mut self.slots.get_mut(self.current)?.registers;
                // SAFETY: this is the player, and the thread was just loaded.
                unsafe { switch::run(registers) };
                let copy = time_stamp_reached(registers, address)?;
                (registers.rip, registers.r11) = (copy + kind.length(), registers.rdx);
                [registers.rax, registers.rbx, registers.rcx, registers.rdx] = values;
                *registers = registers.normalized();
            }
            Event::Return(result) => {
                let registers = &mut self.slots.get_mut(self.current)?.registers;
                if let Some(direction) = self.tap {
                    tap::visit(direction, registers, result, &mut self.tapper)?;
                }
                registers.rax = result as u64;
            }
            Event::Write { address, bytes } => {
                // SAFETY: the target is the program's memory, to which nothing here refers.
                unsafe {
                    ptr::copy_nonoverlapping(bytes.0.as_ptr(), address.0 as _, bytes.0.len())
                };
            }
            Event::Output { address, length, digest, .. } => {
                let length = length as usize;
                // SAFETY: the source is the program's memory, and `OUTPUT` has room.
                let copy = unsafe {
                    ptr::copy_nonoverlapping(address.0 as *const u8, self.output, length);
                    slice::from_raw_parts(self.output, length)
                };
                self.output = self.output.wrapping_add(length);
                return (digest_bytes(copy) == digest).then_some(());
            }
            Event::Input { address, length, digest } => {
                let start = ptr::NonNull::new(address.0 as *mut u8)?;
                // SAFETY: this is the program's memory, and no thread of the program is running.
                let bytes = unsafe { slice::from_raw_parts(start.as_ptr(), length as usize) };
                return (digest_wide(bytes) == digest).then_some(());
            }
            Event::Completion(ref completion) => {
                if let Some(direction) = self.tap {
                    tap::visit_completion(direction, completion, &mut self.tapper)?;
                }
            }
            Event::Clock(_) => {}
            _ => {
                // SAFETY: the event's ranges lie outside `rrpage`'s memory.
                let result = unsafe { mappings::change(event) }?;
                if result < 0 {
                    // SAFETY: the control block is mapped, and nothing holds a reference to it.
                    unsafe { (*SHARED).errno = result.unsigned_abs() };
                    return None;
                }
            }
        }
        Some(())
    }

    /// Puts the current thread's vector registers and segment bases in the CPU.
    #[inline]
    fn load(&mut self) -> Option<()> {
        if self.loaded != self.current {
            let [from, to] = self.slots.get_disjoint_mut([self.loaded, self.current]).ok()?;
            // SAFETY: this is the player, and each slot has an aligned area of its own.
            unsafe {
                let has_instructions = (*SHARED).has_base_instructions != 0;
                switch::swap_extended(extended_area(self.loaded), extended_area(self.current));
                switch::swap_bases(&mut from.registers, &to.registers, has_instructions);
                (*SHARED).loaded = self.current as u64;
            }
            self.loaded = self.current;
        }
        Some(())
    }
}

/// For a thread at `ENTRY`, the stub's copy of the instruction at `address`, if it has come from there.
#[inline]
fn time_stamp_reached(registers: &Registers, address: Addr) -> Option<u64> {
    let copy = registers.rcx.checked_sub(AT_TIME_STAMP).filter(|copy| *copy < AT_TIME_STAMP)?;
    // SAFETY: the stub is readable, and the supervisor has put the jump and the word there.
    let site = unsafe {
        let way = copy + 2 + u64::from(((copy + 1) as *const u8).read());
        ((way - 8) as *const u64).read_unaligned()
    };
    (site == address.0).then_some(copy)
}

/// Lets a thread at `ENTRY` into `call`. One that came for another call stays where it is.
#[inline]
fn accept(call: &Call, registers: &mut Registers) -> Option<()> {
    let is_same = registers.rax as u32 == call.number
        && registers.rcx == call.resume.0
        && registers.digest_at_syscall() == call.digest
        && call.args.iter().zip(registers.syscall_args()).all(|(recorded, arg)| *recorded == arg);
    is_same.then(|| {
        registers.rip = registers.rcx;
        enter_syscall(registers);
    })
}
