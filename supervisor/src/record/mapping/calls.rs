//! The syscalls that map, move and detach objects.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_PRIVATE, MAP_TYPE, MREMAP_DONTUNMAP, PROT_EXEC, PROT_READ, PROT_WRITE,
};
use rustix::fs::makedev;
use syscalls::Sysno;
use trace_format::syscalls::Args;
use trace_format::{Addr, Backing, Bytes, Event, PAGE_SIZE, Span};

use super::files::{self, FileId};
use super::objects::Object;
use crate::record::model::{Thread, View};
use crate::record::recorder::Recorder;
use crate::tracee::maps;

/// A space's views are pruned whenever their number reaches a multiple of this.
const VIEWS_PER_PRUNING: usize = 512;

/// How an object is mapped.
#[derive(Clone, Copy)]
pub struct Placement {
    pub range: Span,
    pub protection: u32,
    pub offset: u64,
    /// Stores through it, now or after an `mprotect`, reach the object.
    pub writes_through: bool,
}

impl Recorder {
    /// For any `mmap` but one of private zeros.
    pub fn log_mmap(&mut self, thread: &mut Thread, args: &Args, start: Addr) -> Result<()> {
        let [_, length, protection, flags, fd, offset] = *args;
        let (range, flags, fd) = (Span::pages(start, length), flags as u32, fd as u32);
        let protection = protection as u32 & (PROT_READ | PROT_WRITE | PROT_EXEC);
        let shared = flags & MAP_TYPE != MAP_PRIVATE;
        let link = files::link(thread.task, fd);
        let status = (flags & MAP_ANONYMOUS == 0).then(|| fs::metadata(&link)).transpose()?;
        let is_dev_zero = |status: &fs::Metadata| {
            status.file_type().is_char_device() && status.rdev() == makedev(1, 5)
        };

        match status.filter(|status| !is_dev_zero(status)) {
            None if shared => {
                let object = self.objects.add_memory(&mut self.journal, range.length, "");
                self.log_view(
                    thread,
                    &object,
                    Placement { range, protection, offset: 0, writes_through: true },
                );
            }
            None => {
                if protection & PROT_EXEC != 0 {
                    self.expect_generated_code(thread);
                }
                thread.space.remove_views(range);
                self.journal
                    .log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
            }
            Some(status) if status.is_file() => {
                let writes_through = shared && files::is_open_for_writing(thread.task, fd)?;
                let placement = Placement { range, protection, offset, writes_through };
                if let Err(error) = self.log_file_mapping(thread, &link, None, placement, !shared) {
                    self.stop_recording(format_args!("{error:#}"));
                }
            }
            Some(_) => {
                let name = fs::read_link(&link)?;
                self.stop_recording(format_args!(
                    "the program mapped {name:?}, which is not a regular file"
                ));
            }
        }
        Ok(())
    }

    /// `link` leads to the file, and `name` is what to call it if `link` does not say.
    pub fn log_file_mapping(
        &mut self,
        thread: &mut Thread,
        link: &Path,
        name: Option<&Path>,
        placement: Placement,
        private: bool,
    ) -> Result<Rc<Object>> {
        let object = self.object_for_file(thread, link, name).with_context(|| {
            format!(
                "cannot copy the mapped file {:?}",
                fs::read_link(link).as_deref().unwrap_or(link)
            )
        })?;
        self.log_view(thread, &object, placement);
        if private && placement.protection & PROT_EXEC != 0 {
            let hazards = object.hazards(link, self.options.cpu())?;
            if !hazards.is_elf || placement.protection & PROT_WRITE != 0 {
                self.expect_generated_code(thread);
            }
            for (address, bytes) in hazards.patches(placement.range, placement.offset) {
                self.journal.poke(thread, address, &bytes)?;
            }
            if let Some(view) = thread.space.layout.borrow_mut().views.last_mut() {
                view.is_code = placement.protection & PROT_WRITE == 0;
            }
            if placement.protection & PROT_WRITE == 0 {
                self.set_traps(thread, link, placement.range, placement.offset)?;
            }
        }
        Ok(object)
    }

    pub fn object_for_file(
        &mut self,
        thread: &Thread,
        link: &Path,
        name: Option<&Path>,
    ) -> Result<Rc<Object>> {
        let status = fs::metadata(link)?;
        if let Some(object) = self.objects.file(FileId::of(&status)) {
            if !object.is_mutable() && object.matches(&status) {
                return Ok(object);
            }
            // While nobody had it mapped, anything may have happened to it.
            if self.is_in_use(thread, &object) {
                if object.is_mutable() && object.size() == status.size() {
                    return Ok(object);
                }
                self.warn_of_change(fs::read_link(link).as_deref().unwrap_or(link));
            }
        }
        let (file, watched) = (FileId::of(&status), &self.slots.arena.watched);
        watched.insert(file.device, file.inode);
        self.slots.doubt_descriptors();
        self.await_writers(file);
        let object = self.objects.add_file(&mut self.journal, link, name);
        watched.remove(file.device, file.inode);
        Ok(object?)
    }

    fn log_view(&mut self, thread: &mut Thread, object: &Rc<Object>, placement: Placement) {
        let Placement { range, protection, offset, writes_through } = placement;
        // Natively, a private mapping too follows its file, until the program writes to the page.
        let backing = if writes_through {
            self.warn_of_other_mappers(thread, object);
            object.make_mutable(&mut self.journal);
            thread.space.slot.maps_shared.store(true, Relaxed);
            Backing::Shared { object: object.id, offset }
        } else {
            Backing::Private { object: object.id, offset }
        };
        self.journal.log(thread, &Event::Map { range, protection, backing });
        let views = thread.space.layout.borrow().views.len();
        if views != 0 && views.is_multiple_of(VIEWS_PER_PRUNING) {
            thread.space.prune_views(thread.task);
        }
        thread.space.add_view(View { range, object: object.clone(), is_code: false });
        thread.must_join = object.is_mutable().then(|| object.clone());
    }

    pub fn log_mremap(&mut self, thread: &Thread, args: &Args, start: Addr) {
        let [old_start, old_length, new_length, flags, ..] = *args;
        let (from, to) = (Span::pages(Addr(old_start), old_length), Span::pages(start, new_length));
        let keep_source = flags as u32 & MREMAP_DONTUNMAP != 0;
        if from.start == to.start && to.length > from.length {
            // In replay, a stack's room to grow may lie there.
            self.journal.log(thread, &Event::Unmap(Span::between(from.end(), to.end())));
        }
        self.journal.log(thread, &Event::Remap { from, to, keep_source });
        let moved = thread
            .space
            .layout
            .borrow()
            .views
            .iter()
            .find(|view| view.range.contains(from.start))
            .cloned();
        if !keep_source {
            thread.space.remove_views(from);
        }
        match moved {
            Some(view) => thread.space.add_view(View { range: to, is_code: false, ..view }),
            None => thread.space.remove_views(to),
        }
    }

    pub fn log_shmat(&mut self, thread: &mut Thread, segment: u32, start: Addr) -> Result<()> {
        let mapping =
            maps::read_in_detail(thread.task)?.into_iter().find(|(it, _)| it.range.start == start);
        let (maps::Mapping { range, protection, .. }, details) =
            mapping.context("an attached segment is not mapped")?;
        if protection & PROT_EXEC != 0 {
            self.expect_generated_code(thread);
        }
        let known = self.objects.segments.get(&segment).cloned();
        let object = match known.filter(|object| self.is_in_use(thread, object)) {
            Some(object) => object,
            None => {
                let object = self.objects.add_memory(&mut self.journal, range.length, "");
                let pages = if details.is_partly_swapped {
                    (0..range.length).step_by(PAGE_SIZE as usize).collect()
                } else {
                    pages_in_memory(thread, range)?
                };
                for offset in pages {
                    let page: [u8; PAGE_SIZE as usize] = thread.task.read_value(start + offset)?;
                    if page != [0; _] {
                        let (id, bytes) = (object.id, Bytes(&page));
                        self.journal.append(&Event::ObjectWrite { id, offset, bytes });
                    }
                }
                self.objects.segments.insert(segment, object.clone());
                object
            }
        };
        self.log_view(
            thread,
            &object,
            Placement { range, protection, offset: 0, writes_through: true },
        );
        Ok(())
    }

    pub fn log_shmdt(&mut self, thread: &Thread, start: Addr) {
        let views = thread.space.layout.borrow().views.clone();
        let Some(first) = views.iter().find(|view| view.range.start == start) else { return };
        let whole = Span { start, length: first.object.size() };
        for view in views
            .iter()
            .filter(|view| Rc::ptr_eq(&view.object, &first.object) && whole.overlaps(view.range))
        {
            self.journal.log(thread, &Event::Unmap(view.range));
            thread.space.remove_views(view.range);
        }
    }
}

/// The offsets of the pages that shared memory has. Reading any other would allocate it.
fn pages_in_memory(thread: &Thread, range: Span) -> Result<Vec<u64>> {
    let (scratch, mut offsets) = (thread.slot.scratch(), Vec::new());
    for first in (0..range.length).step_by((scratch.length * PAGE_SIZE) as usize) {
        let count = scratch.length.min((range.length - first) / PAGE_SIZE);
        thread
            .task
            .inject(Sysno::mincore, &[range.start.0 + first, count * PAGE_SIZE, scratch.start.0])?;
        let mut states = vec![0; count as usize];
        thread.task.read(scratch.start, &mut states)?;
        let present = (0..).zip(states).filter(|(_, state)| state & 1 != 0);
        offsets.extend(present.map(|(page, _)| first + page * PAGE_SIZE));
    }
    Ok(offsets)
}
