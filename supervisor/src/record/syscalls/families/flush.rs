//! The bytes between a mapped file's end and the end of its last page.
//!
//! A store there belongs to no file, and each file system clears it at times of its own: when the page
//! is written to the disk, or when the file grows. So what is there is logged after such calls.

use std::rc::Rc;
use std::{fs, io};

use linux_raw_sys::general::{__NR_msync, __NR_sync, __NR_syncfs, PROT_WRITE};
use trace_format::syscalls::Wait;
use trace_format::{Addr, PAGE_SIZE, Span};

use crate::procfs::maps;
use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::files;
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, Object, View, Views};
use crate::record::model::{Thread, Turn};
use crate::record::syscalls::family::{Family, Verdict};

/// The places past a file's end where a thread's address space shows anything but zeros.
#[derive(Default)]
pub struct Tails(Vec<Span>);

impl Tails {
    pub fn of_object(thread: &Thread, views: &Views, object: &Object) -> Self {
        if object.size().is_multiple_of(PAGE_SIZE) {
            return Self::default();
        }
        Self::in_views(thread, &views.reaching_past(&thread.space(), object, object.size()))
    }

    fn in_views(thread: &Thread, views: &[View]) -> Self {
        let space = thread.space();
        let tail = |view: &View| {
            let end =
                view.object.size().checked_sub(view.offset).filter(|it| *it < view.range.length)?;
            let start: Addr = view.range.start + end;
            let mut bytes = vec![0; (start.page_up() - start) as usize];
            space.memory.peek(start, &mut bytes);
            bytes.iter().any(|byte| *byte != 0).then(|| Span::between(start, start.page_up()))
        };
        Self(views.iter().filter(|view| view.writes_through).filter_map(tail).collect())
    }

    pub fn log(&self, thread: &Thread, journal: &Journal) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut writable = maps::read(thread.task())?;
        writable.retain(|it| it.shared && it.protection & PROT_WRITE != 0);
        let tails =
            self.0.iter().filter(|tail| writable.iter().any(|it| it.range.contains(tail.start)));
        tails.into_iter().try_for_each(|tail| journal.log_memory(thread, *tail))
    }
}

/// `fsync`, `msync` and their kin.
pub struct Flush {
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    tails: Tails,
}

impl Flush {
    pub fn new(journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { journal, spaces, tails: Tails::default() }
    }

    fn tails_of(&self, thread: &Thread, call: &Call) -> Tails {
        let (views, space, [first, length, ..]) = (self.spaces.views(), thread.space(), call.args);
        if !views.shares_memory(&space) {
            Tails::default()
        } else if call.number == __NR_msync {
            Tails::in_views(thread, &views.overlapping(&space, Span::pages(Addr(first), length)))
        } else if [__NR_sync, __NR_syncfs].contains(&call.number) {
            Tails::in_views(thread, &views.all(&space))
        } else {
            let status = fs::metadata(files::link(thread.task(), first as u32));
            let object = status.ok().and_then(|status| self.spaces.objects().file(&status));
            object.map(|object| Tails::of_object(thread, views, &object)).unwrap_or_default()
        }
    }
}

impl Family for Flush {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        self.tails = self.tails_of(&turn.thread(), call);
        if !self.tails.0.is_empty() {
            // Memory may change while the call runs, so no other thread may.
            call.wait = Wait::Never;
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<()> {
        Ok(self.tails.log(&turn.thread(), &self.journal)?)
    }
}
