//! Describes the address space that `exec` has made.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use linux_raw_sys::general::{PROT_WRITE, RLIMIT_STACK};
use trace_format::{Addr, Backing, Bytes, Event, ObjectId, PAGE_SIZE, Span};

use super::calls::Placement;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::rewrite;
use crate::tracee::maps::{self, Mapping};

/// The room that replay gives a stack with no limit.
pub const LARGEST_STACK: u64 = 4 << 30;

impl Recorder {
    /// The program's own file, which the `Exec` event names before anything is mapped.
    pub fn executable(&mut self, thread: &Thread) -> Result<ObjectId> {
        let link = PathBuf::from(thread.task.proc_path("exe"));
        Ok(self.object_for_file(thread, &link, None)?.id)
    }

    pub fn log_address_space(
        &mut self,
        thread: &mut Thread,
        mappings: &[Mapping],
        rsp: Addr,
    ) -> Result<()> {
        let executable = PathBuf::from(thread.task.proc_path("exe"));
        let executable_name = fs::read_link(&executable)?;
        for mapping in mappings {
            let Mapping { range, protection, offset, .. } = *mapping;
            let placement = Placement { range, protection, offset, writes_through: false };
            match mapping.name.to_str() {
                Some("[vdso]") => self.log_vdso(thread, placement)?,
                Some("[stack]") => {
                    self.journal
                        .log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
                    self.journal.log_memory(thread, Span::between(rsp, range.end()))?;
                    thread.space.layout.borrow_mut().stack = Some(range);
                    self.resize_stack(thread, mappings)?;
                }
                // The kernel's data for the vDSO, and the vsyscall page.
                Some(label) if label.starts_with("[v") => {}
                _ if mapping.inode == 0 => {
                    self.journal
                        .log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
                }
                _ => {
                    if mapping.name == executable_name {
                        self.log_file_mapping(thread, &executable, None, placement, true)?;
                    } else {
                        // The loader, as the process's own root shows it.
                        let mut link = std::ffi::OsString::from(thread.task.proc_path("root"));
                        link.push(&mapping.name);
                        let link = if Path::new(&link).exists() {
                            link.into()
                        } else {
                            mapping.name.clone()
                        };
                        self.log_file_mapping(thread, &link, Some(&mapping.name), placement, true)?;
                    }
                    self.log_cleared_tail(thread, mapping)?;
                }
            }
        }
        Ok(())
    }

    /// The kernel clears the rest of the page in which a segment's `.bss` begins.
    fn log_cleared_tail(&mut self, thread: &Thread, mapping: &Mapping) -> Result<()> {
        if mapping.protection & PROT_WRITE != 0 {
            let mut page = [0; PAGE_SIZE as usize];
            let length = thread.task.read_some(mapping.range.end() - PAGE_SIZE, &mut page)?;
            let zeros = page[..length].iter().rev().take_while(|byte| **byte == 0).count() as u64;
            self.journal
                .log_memory(thread, Span { start: mapping.range.end() - zeros, length: zeros })?;
        }
        Ok(())
    }

    fn log_vdso(&mut self, thread: &mut Thread, placement: Placement) -> Result<()> {
        let range = placement.range;
        let (object, image) = match self.objects.vdso.take() {
            Some(known) => known,
            None => {
                let mut original = vec![0; range.length as usize];
                thread.task.read(range.start, &mut original)?;
                let image = rewrite::vdso(&original).context("cannot rewrite the kernel's vDSO")?;
                let object = self.objects.add_memory(&mut self.journal, range.length, "[vdso]");
                self.journal.append(&Event::ObjectWrite {
                    id: object.id,
                    offset: 0,
                    bytes: Bytes(&image),
                });
                (object, image)
            }
        };
        let (object, image) = self.objects.vdso.insert((object, image));
        thread.space.memory.poke(range.start, image)?;
        thread.space.layout.borrow_mut().vdso = Some(range);
        let backing = Backing::Private { object: object.id, offset: 0 };
        self.journal.log(thread, &Event::Map { range, protection: placement.protection, backing });
        Ok(())
    }

    /// After a limit has changed.
    pub fn log_stack_room(&mut self, thread: &Thread) -> Result<()> {
        self.resize_stack(thread, &maps::read(thread.task)?)
    }

    /// Replay's stack does not grow. It is as large as the real one may become, so that both
    /// overflow at the same address.
    fn resize_stack(&mut self, thread: &Thread, mappings: &[Mapping]) -> Result<()> {
        let Some(old) = thread.space.layout.borrow().stack else { return Ok(()) };
        let Some(index) = mappings.iter().position(|mapping| {
            mapping.range.overlaps(old) && mapping.name == Path::new("[stack]")
        }) else {
            return Ok(());
        };
        let below = index.checked_sub(1).map_or(Addr::NULL, |below| mappings[below].range.end());
        let limit = thread.task.soft_limit(RLIMIT_STACK)?.min(LARGEST_STACK);
        let start = (old.end() - limit).page_up().max(below).min(mappings[index].range.start);
        if start < old.start {
            let (range, protection) = (Span::between(start, old.start), mappings[index].protection);
            self.journal.log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
        } else if start > old.start.max(below) {
            self.journal.log(thread, &Event::Unmap(Span::between(old.start.max(below), start)));
        }
        thread.space.layout.borrow_mut().stack = Some(Span::between(start, old.end()));
        Ok(())
    }
}
