//! Describes the address space that `exec` has made.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use trace_format::{Addr, Backing, Bytes, Event, ObjectId, PAGE_SIZE, Span};

use super::copies::Request;
use super::object::Object;
use super::spaces::{AddressSpaces, Placement};
use crate::procfs::maps::Mapping;
use crate::record::call::annex;
use crate::record::failure::{Failure, Result};
use crate::record::journal::Journal;
use crate::record::model::{Halted, Thread};
use crate::rewrite::{self, Code, Vdso};
use crate::tracee::unfiltered;

pub struct NewPrograms {
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    /// The vDSO, which is the same for every program, and its rewritten image if it has one.
    vdso: OnceCell<(Rc<Object>, Vdso)>,
}

impl NewPrograms {
    pub fn new(journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { journal, spaces, vdso: OnceCell::new() }
    }

    /// The program's own file, which the `Exec` event names before anything is mapped.
    pub fn executable(&self, thread: &Thread) -> Result<ObjectId> {
        let link = thread.task().proc_path("exe");
        let (link, part) = (link.as_ref(), 0..u64::MAX);
        let request = Request { link, name: None, part, is_shared: false, writes_through: false };
        Ok(self.spaces.copies().provide(thread, &request)?.id)
    }

    pub fn log_mappings(&self, thread: &Thread, mappings: &[Mapping], rsp: Addr) -> Result<()> {
        let executable = PathBuf::from(thread.task().proc_path("exe"));
        let executable_name = fs::read_link(&executable)?;
        for mapping in mappings {
            let Mapping { range, protection, offset, .. } = *mapping;
            let placement = Placement { range, protection, offset, writes_through: false };
            match mapping.name.to_str() {
                Some("[vdso]") if unfiltered::is_chosen() => {}
                Some("[vdso]") => self.log_vdso(thread, range, protection)?,
                Some("[stack]") => {
                    self.spaces.log_zeros(thread, range, protection)?;
                    self.journal.log_memory(thread, Span::between(rsp, range.end()))?;
                    self.spaces.stacks().log_main(thread, range, mappings)?;
                }
                // The kernel's data for the vDSO, and the vsyscall page.
                Some(label) if label.starts_with("[v") => {}
                _ if mapping.inode == 0 => self.spaces.log_zeros(thread, range, protection)?,
                _ if mapping.name == executable_name => {
                    self.spaces.log_file_view(thread, (&executable, None), placement, true)?;
                    self.log_cleared_tail(thread, mapping)?;
                }
                _ => {
                    let link = link_to_loader(thread, &mapping.name);
                    self.spaces.log_file_view(
                        thread,
                        (&link, Some(&mapping.name)),
                        placement,
                        true,
                    )?;
                    self.log_cleared_tail(thread, mapping)?;
                }
            }
        }
        if mappings.iter().any(|it| !it.protection & (PROT_WRITE | PROT_EXEC) == 0) {
            self.spaces.note_protection(thread, PROT_EXEC);
        }
        Ok(())
    }

    /// For a process that will be detached from: logs its vDSO as it is, and sends that to the annex.
    pub fn log_vdso_with_annex(&self, halted: &mut Halted, mappings: &[Mapping]) -> Result<()> {
        let (thread, range) = (&halted.thread(), annex::vdso_in(mappings)?);
        let (space, protection) = (thread.space(), PROT_READ | PROT_EXEC);
        let mut image = vec![0; range.length as usize];
        thread.task().read(range.start, &mut image)?;
        let (object, _) = self.vdso.get_or_init(|| {
            let image = image.clone();
            let object = self.spaces.objects().add_memory(range.length, "[vdso]");
            self.journal.append(&Event::ObjectWrite {
                id: object.id,
                offset: 0,
                bytes: Bytes(&image),
            });
            (object, Vdso { image, clock: None })
        });
        let backing = Backing::Private { object: object.id, offset: 0 };
        self.journal.log(thread, &Event::Map { range, protection, backing });

        let page = Span { start: annex::find_or_map(halted, &space.memory)?, length: PAGE_SIZE };
        let stubs = page.start + annex::STUBS;
        let detours = rewrite::vdso_detours(Code { start: range.start, bytes: &image }, stubs)
            .ok_or_else(|| {
                Failure::must_end("this kernel's vDSO has a layout that Backspin does not know")
            })?;
        self.journal.log(thread, &Event::Map { range: page, protection, backing: Backing::Zeros });
        self.journal.poke(thread, page.start, annex::finisher())?;
        self.journal.poke(thread, stubs, &detours.stubs)?;
        self.spaces.sites().note_vdso(&space, page);
        for (address, code) in detours.patches {
            thread.undo.traps().patches().note(&space.memory, address, &code);
            self.journal.poke(thread, address, &code)?;
        }
        Ok(())
    }

    /// The kernel clears the rest of the page in which a segment's `.bss` begins.
    fn log_cleared_tail(&self, thread: &Thread, mapping: &Mapping) -> io::Result<()> {
        if mapping.protection & PROT_WRITE == 0 {
            return Ok(());
        }
        let mut page = [0; PAGE_SIZE as usize];
        let length = thread.task().read_some(mapping.range.end() - PAGE_SIZE, &mut page)?;
        let zeros = page[..length].iter().rev().take_while(|byte| **byte == 0).count() as u64;
        self.journal.log_memory(thread, Span { start: mapping.range.end() - zeros, length: zeros })
    }

    fn log_vdso(&self, thread: &Thread, range: Span, protection: u32) -> Result<()> {
        let (object, vdso) = match self.vdso.get() {
            Some(known) => known,
            None => {
                let mut original = vec![0; range.length as usize];
                thread.task().read(range.start, &mut original)?;
                let vdso = rewrite::vdso(&original).map_err(|error| {
                    Failure::MustEnd(format!("cannot rewrite the kernel's vDSO: {error}"))
                })?;
                let object = self.spaces.objects().add_memory(range.length, "[vdso]");
                self.journal.append(&Event::ObjectWrite {
                    id: object.id,
                    offset: 0,
                    bytes: Bytes(&vdso.image),
                });
                self.vdso.get_or_init(|| (object, vdso))
            }
        };
        let space = thread.space();
        space.memory.poke(range.start, &vdso.image)?;
        let places =
            vdso.clock.into_iter().flat_map(|at| [range.start, range.end(), range.start + at]);
        space.slot.vdso.iter().zip(places).for_each(|(word, place)| word.store(place.0, Relaxed));
        self.spaces.sites().note_vdso(&space, range);
        let backing = Backing::Private { object: object.id, offset: 0 };
        self.journal.log(thread, &Event::Map { range, protection, backing });
        Ok(())
    }
}

/// The loader, as the process's own root shows it.
fn link_to_loader(thread: &Thread, name: &Path) -> PathBuf {
    let mut link = OsString::from(thread.task().proc_path("root"));
    link.push(name);
    if Path::new(&link).exists() { link.into() } else { name.into() }
}
