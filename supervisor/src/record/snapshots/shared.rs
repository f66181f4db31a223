//! Reads the objects that differ from their copies: shared memory, mapped files that the recording may
//! have changed, and those that the trace has got in parts.

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use syscalls::Sysno;
use trace_format::{ObjectId, PAGE_SIZE, Span, ThreadId};

use crate::record::failure::refusable;
use crate::record::files::{self, FileId};
use crate::record::memory::{Object, View};
use crate::record::model::Thread;
use crate::trace::snapshots::{ChangedObject, View as ObjectView};
use crate::tracee::contents::{Take, read_file_pages, read_pages};
use crate::tracee::{Memory, Stopped, Task};

/// Reading this much of shared memory's holes, which fills them, does no harm.
const HARMLESS: u64 = 256 << 10;

/// The ways to each object's present contents.
#[derive(Default)]
pub struct SharedObjects(FxHashMap<ObjectId, Known>);

struct Known {
    way: Way,
    /// The pages that the trace gets anew before they are mapped.
    missing: Vec<Range<u64>>,
}

enum Way {
    File(File),
    /// A file that can be read while the program runs, since any change shows in this status.
    Steady(File, Metadata),
    /// Its name is gone, but the program may still have it open.
    Nameless(FileId),
    /// No file leads to it. These are the offsets that were asked about, and the holes among them.
    Memory {
        known: RangeSet<u64>,
        holes: RangeSet<u64>,
    },
}

impl Way {
    fn to(object: &Object) -> Self {
        match object.reopen() {
            Some(Ok(file)) => match file.metadata() {
                Ok(status) if object.is_steady(&status) => Self::Steady(file, status),
                _ => Self::File(file),
            },
            Some(Err(file)) => Self::Nameless(file),
            None => Self::Memory { known: RangeSet::new(), holes: RangeSet::new() },
        }
    }
}

impl SharedObjects {
    pub fn add(&mut self, object: &Object) {
        let known = || Known { way: Way::to(object), missing: object.missing_pages() };
        self.0.entry(object.id).or_insert_with(known);
    }

    /// Whether the program has to wait while any of them is read.
    pub fn needs_hold(&self) -> bool {
        !self.0.keys().all(|id| self.is_steady(*id))
    }

    pub fn is_steady(&self, id: ObjectId) -> bool {
        matches!(self.way(id), Some(Way::Steady(..)))
    }

    /// Whether the holes in a view have yet to be found.
    pub fn lacks_holes(&self, view: &View) -> bool {
        matches!(self.way(view.object.id), Some(Way::Memory { known, .. })
            if view.range.length > HARMLESS && known.gaps(&offsets(view)).next().is_some())
    }

    fn way(&self, id: ObjectId) -> Option<&Way> {
        self.0.get(&id).map(|known| &known.way)
    }

    /// Asks the kernel which pages the view lacks. Only one who maps shared memory can ask that.
    pub fn find_holes(
        &mut self,
        thread: &Thread,
        stopped: &mut Stopped,
        view: &View,
    ) -> io::Result<()> {
        let Some(Known { way: Way::Memory { known, holes }, .. }) = self.0.get_mut(&view.object.id)
        else {
            return Ok(());
        };
        known.insert(offsets(view));
        // A page in swap looks like a hole.
        let system = rustix::system::sysinfo();
        if system.freeswap != system.totalswap
            && crate::procfs::maps::read_in_detail(thread.task())?
                .iter()
                .any(|(it, details)| it.range.overlaps(view.range) && details.is_partly_swapped)
        {
            return Ok(());
        }
        // The thread's own call may have outputs there.
        let (scratch, pages) = (thread.slot.scratch(), view.range.length / PAGE_SIZE);
        let mut kept = vec![0; scratch.length.min(pages) as usize];
        stopped.read(scratch.start, &mut kept)?;
        for first in (0..pages).step_by(kept.len()) {
            let mut states = vec![0; kept.len().min((pages - first) as usize)];
            let start = view.range.start.0 + first * PAGE_SIZE;
            let arguments = [start, states.len() as u64 * PAGE_SIZE, scratch.start.0];
            let asked = refusable(stopped.inject(Sysno::mincore, &arguments))?;
            stopped.read(scratch.start, &mut states)?;
            stopped.write(scratch.start, &kept)?;
            let mut offset = view.offset + first * PAGE_SIZE;
            for run in states.chunk_by(|a, b| (a ^ b) & 1 == 0).filter(|_| asked.is_ok()) {
                let end = offset + run.len() as u64 * PAGE_SIZE;
                if run[0] & 1 == 0 {
                    holes.insert(offset..end);
                }
                offset = end;
            }
        }
        Ok(())
    }

    /// `task_of` gives a task in the address space of a view's thread.
    pub fn read(
        &self,
        object: &mut ChangedObject,
        task_of: &dyn Fn(ThreadId) -> io::Result<Task>,
        take: Take,
    ) -> io::Result<()> {
        let mut unread: RangeSet<u64> = object.changed.iter().cloned().collect();
        let missing = self.0.get(&object.id).map_or(&[][..], |known| &known.missing);
        missing.iter().for_each(|pages| unread.remove(pages.clone()));
        object.changed = unread.iter().cloned().collect();

        let (way, no_holes) = (self.way(object.id), RangeSet::new());
        let mut read_file = |file: &File| {
            unread.iter().try_for_each(|pages| read_file_pages(file, pages.clone(), take))
        };
        match way {
            Some(Way::File(file)) => return read_file(file),
            Some(Way::Steady(file, before)) => {
                read_file(file)?;
                let stamp = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
                let changed = || io::Error::other("a mapped file was changed while it was read");
                return (stamp(&file.metadata()?) == stamp(before))
                    .then_some(())
                    .ok_or_else(changed);
            }
            Some(Way::Nameless(file)) => {
                let open = |view: &ObjectView| open_as(task_of(view.thread).ok()?, *file);
                if let Some(file) = object.views.iter().find_map(open) {
                    return read_file(&file);
                }
            }
            Some(Way::Memory { .. }) | None => {}
        }
        let holes = if let Some(Way::Memory { holes, .. }) = way { holes } else { &no_holes };
        // A private view shows the object only where nothing else can.
        object.views.sort_by_key(|view| !view.is_shared);
        for view in &object.views {
            let shown = view.offset..view.offset + view.range.length;
            let parts = unread
                .overlapping(&shown)
                .map(|it| it.start.max(shown.start)..it.end.min(shown.end));
            let data: Vec<_> =
                parts.flat_map(|part| holes.gaps(&part).collect::<Vec<_>>()).collect();
            if !data.is_empty() {
                let place = |offset: u64| view.range.start + (offset - view.offset);
                let spans: Vec<_> =
                    data.iter().map(|it| Span::between(place(it.start), place(it.end))).collect();
                let offset = |address: u64| view.offset + (address - view.range.start.0);
                let memory = Memory::open(task_of(view.thread)?)?;
                read_pages(&memory, &spans, &mut |address, pages| take(offset(address), pages))?;
            }
            unread.remove(shown);
        }
        let read = object.changed.iter().flat_map(|pages| unread.gaps(pages));
        object.changed = read.collect();
        Ok(())
    }
}

fn offsets(view: &View) -> Range<u64> {
    view.offset..view.offset + view.range.length
}

/// The file, if the task has a descriptor for it.
fn open_as(task: Task, file: FileId) -> Option<File> {
    let mut links = task.proc().descriptors().ok()?.into_iter().map(|fd| files::link(task, fd));
    File::open(links.find(|link| fs::metadata(link).is_ok_and(|it| FileId::of(&it) == file))?).ok()
}
