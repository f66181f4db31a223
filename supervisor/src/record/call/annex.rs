//! The *annex* is the one page of code that an attach leaves in a process for good, near its vDSO.
//!
//! It holds the [finisher](rrpage::finisher), and the stubs to which the vDSO's functions jump while the
//! process is recorded. A thread or a signal's frame may point into either long after a detach. Both work
//! without the recorder, and the next attach uses the same page.

use std::io;
use std::path::Path;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ};
use memchr::memmem;
use rrpage::layout::IMAGE;
use seccomp_filter::{IMAGE_FLAGS, IMAGE_PROTECTION};
use syscalls::Sysno;
use trace_format::{Addr, PAGE_SIZE, Span};

use crate::procfs::maps::{self, Mapping};
use crate::rewrite::SYSCALL;
use crate::tracee::{Memory, Stopped, image};

/// Where the vDSO's stubs start.
pub const STUBS: u64 = 256;
/// A jump from the vDSO reaches this far.
const REACH: u64 = (2 << 30) - (1 << 20);
const FINISHER: Span = Span::between(image::FINISH_CALL, image::FINISH_END);
const _: () = assert!(FINISHER.length <= STUBS);

pub fn finisher() -> &'static [u8] {
    &image::BYTES[(FINISHER.start - IMAGE.start) as usize..][..FINISHER.length as usize]
}

pub fn vdso_in(mappings: &[Mapping]) -> io::Result<Span> {
    let vdso = mappings.iter().find(|it| it.name == Path::new("[vdso]"));
    vdso.map(|it| it.range).ok_or_else(|| io::Error::other("it has no vDSO"))
}

/// A `syscall` instruction through which to inject into a process that has no `rrpage`.
pub fn syscall_in(vdso: Span, memory: &Memory) -> io::Result<Addr> {
    let mut code = vec![0; vdso.length as usize];
    memory.peek(vdso.start, &mut code);
    let offset = memmem::find(&code, &SYSCALL)
        .ok_or_else(|| io::Error::other("its vDSO makes no syscall"))?;
    Ok(vdso.start + offset as u64)
}

pub fn is_at(memory: &Memory, page: Addr) -> bool {
    let mut code = [0; FINISHER.length as usize];
    memory.peek(page, &mut code) == code.len() && code == finisher()
}

/// Finds the annex, or else maps one.
pub fn find_or_map(stopped: &mut Stopped, memory: &Memory) -> io::Result<Addr> {
    let mappings = maps::read(stopped.task())?;
    let vdso = vdso_in(&mappings)?;
    let distance = |page: &Addr| page.0.abs_diff(vdso.start.0);
    // The kernel may have joined it to a neighbour.
    let code = mappings.iter().filter(|it| it.inode == 0 && it.protection == PROT_READ | PROT_EXEC);
    let mut pages = code.flat_map(|it| [it.range.start, it.range.end() - PAGE_SIZE]);
    if let Some(page) = pages.find(|page| distance(page) < REACH && is_at(memory, *page)) {
        return Ok(page);
    }
    // A stack needs the room below it, and a heap the room above.
    let nearest_in_gap = |pair: &[Mapping]| {
        let gap = Span::between(pair[0].range.end(), pair[1].range.start);
        let page = if gap.start > vdso.start { gap.start } else { gap.end() - PAGE_SIZE };
        let is_needed = pair[1].name == Path::new("[stack]") && gap.end() - page < 1 << 20;
        (gap.length != 0 && !is_needed).then_some(page)
    };
    let page = mappings.windows(2).filter_map(nearest_in_gap).min_by_key(distance);
    let page = page.filter(|page| distance(page) < REACH);
    let page = page.ok_or_else(|| io::Error::other("there is no free page near its vDSO"))?;
    let args = [page.0, PAGE_SIZE, IMAGE_PROTECTION.into(), IMAGE_FLAGS.into()];
    crate::faults::as_one(|| {
        if has_image(memory) {
            stopped.inject(Sysno::mmap, &args)?;
        } else {
            stopped.inject_from(syscall_in(vdso, memory)?, Sysno::mmap, &args)?;
        }
        memory.poke(page, finisher()).map(|()| page)
    })
}

/// Whether a process has this build's `rrpage`.
pub fn has_image(memory: &Memory) -> bool {
    let mut code = [0; 2 * PAGE_SIZE as usize];
    let through_site = (image::INJECTED - IMAGE.start) as usize;
    memory.peek(IMAGE.start, &mut code) == code.len()
        && code[..through_site] == image::BYTES[..through_site]
}
