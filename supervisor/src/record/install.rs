//! Puts `rrpage` and the arena into a process that has just been through `exec`, or attached to.

use std::io;

use linux_raw_sys::general::__NR_mmap;
use rrpage::layout::{IMAGE, PRIVATE, RESERVED};
use syscalls::Sysno;
use trace_format::PAGE_SIZE;
use zerocopy::IntoBytes;

use super::arena::Slots;
use super::call::annex;
use super::model::Space;
use crate::faults;
use crate::procfs::maps;
use crate::tracee::{Memory, Stopped, image, unfiltered};

pub fn install(stopped: &mut Stopped, space: &Space, slots: &Slots) -> io::Result<()> {
    map_image(stopped, &space.memory)?;
    slots.commons_piece().deliver(stopped, &space.memory)?;
    space.slot.deliver(stopped, &space.memory)?;
    space.memory.poke(PRIVATE.start, [image::RECORD_ENTRY.0, image::INSTRUCTION_ENTRY.0].as_bytes())
}

/// Makes every stub go back to its own instruction, and `rrpage` record nothing more.
pub fn close_fast_path(memory: &Memory) -> io::Result<()> {
    memory.poke(PRIVATE.start, [image::RECORD_BYPASS.0, image::INSTRUCTION_BYPASS.0].as_bytes())
}

pub fn has_image(memory: &Memory) -> bool {
    memory.peek(IMAGE.start, &mut [0]) != 0
}

/// There is no `rrpage` to inject through yet, so the call is made from the program's first page.
pub fn map_image(stopped: &mut Stopped, memory: &Memory) -> io::Result<()> {
    if unfiltered::is_chosen() {
        return map_image_from_vdso(stopped, memory);
    }
    // mov eax, NUMBER; syscall; mov r9, rax; and the call again, which only stops the task. As it is
    // like the first, no filter refuses it.
    let call = [&[0xb8][..], &__NR_mmap.to_le_bytes(), &[0x0f, 0x05]].concat();
    let code = [&call[..], &[0x49, 0x89, 0xc1], &call].concat();
    let start = stopped.registers()?.ip().page_down();
    let mut original = vec![0; code.len()];
    stopped.read(start, &mut original)?;
    let length = PRIVATE.start + PAGE_SIZE - IMAGE.start;
    let (protection, flags) = (seccomp_filter::IMAGE_PROTECTION, seccomp_filter::IMAGE_FLAGS);
    faults::as_one(|| {
        memory.poke(start, &code)?;
        let result = stopped.run_to_syscall(start + code.len() as u64, |registers| {
            (registers.rip, registers.rax) = (start.0, __NR_mmap.into());
            registers.set_syscall_args([
                IMAGE.start.0,
                length,
                protection.into(),
                flags.into(),
                0,
                0,
            ]);
        });
        memory.poke(start, &original)?;
        if result?.r9 != IMAGE.start.0 {
            return Err(io::Error::other(format!(
                "cannot map the recorder's code in it at {}",
                IMAGE.start
            )));
        }
        memory.poke(IMAGE.start, image::BYTES)
    })
}

/// Takes all of the recorder's memory out of a process. Nothing can be injected afterwards.
pub fn uninstall(stopped: &mut Stopped) -> io::Result<()> {
    stopped.inject(Sysno::munmap, &[RESERVED.start.0, RESERVED.length]).map(drop)
}

/// A process that is attached to has other threads, and its code may be shared, so none is changed.
fn map_image_from_vdso(stopped: &mut Stopped, memory: &Memory) -> io::Result<()> {
    let mappings = maps::read(stopped.task())?;
    let site = annex::syscall_in(annex::vdso_in(&mappings)?, memory)?;
    let (protection, flags) = (seccomp_filter::IMAGE_PROTECTION, seccomp_filter::IMAGE_FLAGS);
    let args =
        [IMAGE.start.0, PRIVATE.start + PAGE_SIZE - IMAGE.start, protection.into(), flags.into()];
    faults::as_one(|| {
        // A fork in the middle of an earlier detach has copied these.
        if mappings.iter().any(|it| it.range.overlaps(RESERVED)) {
            stopped.inject_from(site, Sysno::munmap, &[RESERVED.start.0, RESERVED.length])?;
        }
        stopped.inject_from(site, Sysno::mmap, &args)?;
        memory.poke(IMAGE.start, image::BYTES)
    })
}
