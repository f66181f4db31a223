//! The supervisor's side of `rrpage`'s player: lays a batch out, runs it, and takes the threads back.

use std::mem::offset_of;

use anyhow::Result;
use rrpage::layout::{ENTRY, IMAGE};
use rrpage::replay::{CONTROL, Control, EVENTS, STACK, Slot, extended_area};
use trace_format::Registers;
use zerocopy::{FromBytes, IntoBytes};

use super::plan::Plan;
use crate::replay::host::KERNEL_SPACE;
use crate::replay::observer::{self, Halt, Observer};
use crate::replay::processes::Processes;
use crate::replay::stops::leave_vsyscall;
use crate::replay::tap::Tap;
use crate::tracee::{ExtendedState, Stopped, image};

/// Puts the plan's threads and its encoded `events` in the task, which no checkpoint may share.
pub fn lay_out(processes: &Processes, plan: &Plan, events: &[u8], tap: Option<&Tap>) -> Result<()> {
    let (first, space) = processes.current()?;
    let task = space.host_to_read().stopped();
    let control = Control {
        entry: image::REPLAY_ARRIVE.0,
        length: events.len() as u64,
        threads: plan.threads.len() as u64,
        has_base_instructions: crate::sys::cpu::has_base_instructions().into(),
        tap: tap.map_or(0, |tap| tap.direction as u64),
        ..Control::default()
    };
    let mut bytes = control.as_bytes().to_vec();
    for (slot, (id, _)) in plan.threads.iter().enumerate() {
        let thread = processes.thread(*id).expect("the plan found it");
        let rip = space.runnable(thread.registers.ip()).0;
        let registers = Registers { rip, ..thread.registers };
        bytes.extend(Slot { thread: id.0.into(), registers }.as_bytes());
        if slot == 0 {
            task.set_extended_state(&thread.extended)?;
        } else {
            task.write(extended_area(slot), thread.extended.area())?;
        }
    }
    task.write(CONTROL.start, &bytes)?;
    task.write(EVENTS.start, events)?;

    let Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, .. } = first.registers;
    let (rip, rsp) = (image::REPLAY_BATCH.0, STACK.end().0);
    let registers =
        Registers { rip, rsp, cs, ss, ds, es, fs, gs, fs_base, gs_base, ..Registers::default() };
    Ok(task.set_registers(&registers.normalized())?)
}

/// Runs a batch that has been laid out, until it ends or a thread stops outside `rrpage`.
pub fn run(task: &mut Stopped, observer: &mut dyn Observer) -> Result<(Halt, Registers)> {
    loop {
        let (halt, mut registers) = observer::run(task, observer)?;
        match halt {
            Halt::Syscall if registers.ip() >= KERNEL_SPACE => leave_vsyscall(task, &registers)?,
            Halt::Syscall if registers.ip() != image::DOORBELL_RUNG => {
                // This `syscall` has no detour, so do what a stub would have done.
                (registers.rax, registers.rcx) = (registers.orig_rax, registers.rip);
                registers.rip = ENTRY.0;
                task.set_registers(&registers.normalized())?;
                continue;
            }
            Halt::InRrpage => {
                // This makes the player end the batch before its next event.
                task.write(CONTROL.start + offset_of!(Control, length) as u64, &[0; 8])?;
                continue;
            }
            _ => {}
        }
        return Ok((halt, registers));
    }
}

/// Takes the threads back from a task that stopped with `registers`.
pub fn collect(processes: &mut Processes, plan: &Plan, registers: &Registers) -> Result<Control> {
    let task = processes.current()?.1.host_to_read().task();
    let mut bytes = vec![0; size_of::<Control>() + plan.threads.len() * size_of::<Slot>()];
    task.read(CONTROL.start, &mut bytes)?;
    let (control, slots) = Control::read_from_prefix(&bytes).expect("it is long enough");
    let slots = slots.chunks(size_of::<Slot>()).flat_map(Slot::read_from_bytes);
    for (number, (slot, (id, _))) in slots.zip(&plan.threads).enumerate() {
        let (thread, space) = processes.thread_mut(*id)?;
        thread.registers = slot.registers;
        if number as u64 != control.loaded {
            let mut area = thread.extended.area().to_vec();
            task.read(extended_area(number), &mut area)?;
            thread.extended = ExtendedState::from_xsave(area).into();
            continue;
        }
        thread.extended = space.host_to_read().stopped().extended_state()?.into();
        if IMAGE.contains(registers.ip()) {
            let Registers { ds, es, fs, gs, fs_base, gs_base, .. } = *registers;
            thread.registers = Registers { ds, es, fs, gs, fs_base, gs_base, ..thread.registers };
        } else {
            thread.registers = registers.normalized();
        }
    }
    Ok(control)
}
