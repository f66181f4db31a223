//! Finding the pages that were written since the last point.

use std::cell::RefCell;
use std::io;
use std::rc::{Rc, Weak};

use linux_raw_sys::general::{
    O_CLOEXEC, PAGE_IS_WRITTEN, PM_SCAN_CHECK_WPASYNC, PM_SCAN_WP_MATCHING, UFFD_USER_MODE_ONLY,
};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use syscalls::Sysno;
use trace_format::{PAGE_SIZE, Span};

use super::resident;
use crate::procfs::Pagemap;
use crate::procfs::maps::Mapping;
use crate::spans;
use crate::sys::pagemap::{self, Query};
use crate::sys::userfaultfd::WriteWatch;
use crate::tracee::{Stopped, Task};

/// A way to find the pages that a point has to describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DirtyTracking {
    /// Have the kernel note writes. Needs Linux 6.7; containers often refuse it
    Userfaultfd,
    /// Hash every resident page. Always works
    Hash,
}

/// The kernel's record of writes to one address space.
pub struct WriteTracker {
    watch: WriteWatch,
    pagemap: Pagemap,
    since_point: Written,
    /// Pages that were written no later than in the stretch with this number.
    aside: Option<(u64, Vec<Span>)>,
    /// Asking the kernel clears its record, so each answer is added to all of these.
    readers: RefCell<Vec<Weak<RefCell<Vec<Span>>>>>,
}

/// The pages that are known to have been written since some moment, in order.
pub type Written = Rc<RefCell<Vec<Span>>>;

pub struct Unwritten {
    /// In order.
    pub spans: Vec<Span>,
    pub written_bytes: u64,
}

impl WriteTracker {
    /// Only the task itself can make a `userfaultfd` for its memory. It does not keep it.
    pub fn new(stopped: &mut Stopped) -> io::Result<Self> {
        let task = stopped.task();
        let process = task.open_pidfd()?;
        let flags = O_CLOEXEC | UFFD_USER_MODE_ONLY;
        let number = stopped.inject(Sysno::userfaultfd, &[flags.into()])?;
        let copy = pidfd_getfd(&process, number as i32, PidfdGetfdFlags::empty());
        stopped.inject(Sysno::close, &[number])?;
        let (watch, since_point) = (WriteWatch::new(copy?)?, Written::default());
        let readers = vec![Rc::downgrade(&since_point)].into();
        Ok(Self { watch, pagemap: Pagemap::open(task)?, since_point, aside: None, readers })
    }

    /// The pages written since the last call, in order, less some that were written before this
    /// `stretch` began. All of a new mapping's pages count.
    pub fn take_written(&mut self, task: Task, stretch: u64) -> io::Result<Vec<Span>> {
        self.recall_aside(stretch);
        self.take(task, &self.since_point)
    }

    /// Asks for the pages written so far, which no point needs once the present `stretch` is over. The
    /// task may be running. Returns how many there were.
    pub fn set_aside(&mut self, task: Task, stretch: impl Fn() -> u64) -> u64 {
        let mappings = resident::writable_mappings(task).unwrap_or_default();
        // This fails only once the address space is gone.
        let _ = self.collect(&mappings);
        let pages = self.since_point.borrow().iter().map(|span| span.length / PAGE_SIZE).sum();
        // A stretch that began during the scan may have written some of them.
        let stretch = stretch();
        self.recall_aside(stretch);
        self.aside = Some((stretch, self.since_point.take()));
        pages
    }

    fn recall_aside(&mut self, stretch: u64) {
        if let Some((_, spans)) = self.aside.take().filter(|(then, _)| *then == stretch) {
            merge(&mut self.since_point.borrow_mut(), &spans);
        }
    }

    /// Starts a further record, from now.
    pub fn add_reader(&self, task: Task) -> io::Result<Written> {
        self.collect(&resident::writable_mappings(task)?)?;
        let reader = Written::default();
        self.readers.borrow_mut().push(Rc::downgrade(&reader));
        Ok(reader)
    }

    /// Empties a record, and returns those of its pages that are still writable.
    pub fn take(&self, task: Task, reader: &Written) -> io::Result<Vec<Span>> {
        let mappings = resident::writable_mappings(task)?;
        self.collect(&mappings)?;
        let writable_parts = |span: Span| {
            let first = mappings.partition_point(|it| it.range.end() <= span.start);
            mappings[first..].iter().map_while(move |it| it.range.intersection(span))
        };
        Ok(reader.take().into_iter().flat_map(writable_parts).collect())
    }

    /// Empties a record, and returns the anonymous private memory that is writable and was not written.
    /// A view of a file is left out, since a page that it has lost can look like one in swap.
    pub fn take_unwritten(&self, task: Task, reader: &Written) -> io::Result<Unwritten> {
        let mappings = resident::writable_mappings(task)?;
        self.collect(&mappings)?;
        let anonymous = mappings.iter().filter(|it| !it.shared && it.inode == 0);
        let anonymous: Vec<_> = anonymous.map(|it| it.range).collect();
        let (written, spans) = spans::split(&anonymous, &reader.take());
        Ok(Unwritten { spans, written_bytes: spans::total_length(&written) })
    }

    fn collect(&self, mappings: &[Mapping]) -> io::Result<()> {
        let mut found = Vec::new();
        for mapping in mappings {
            let flags = PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC;
            let resident = Query { flags, ..Pagemap::query(mapping) };
            let written = Query { all_of: PAGE_IS_WRITTEN, ..resident };
            let before = found.len();
            let mut scan = |query| {
                found.truncate(before);
                pagemap::scan(&self.pagemap.0, mapping.range, query, &mut found)
            };
            let tracked = scan(written)
                .or_else(|_| self.watch.register(mapping.range).and_then(|()| scan(resident)));
            if tracked.is_err() {
                found.truncate(before);
                self.pagemap.resident(mapping, &mut found)?;
            }
        }
        self.readers.borrow_mut().retain(|reader| {
            reader.upgrade().inspect(|reader| merge(&mut reader.borrow_mut(), &found)).is_some()
        });
        Ok(())
    }
}

fn merge(spans: &mut Vec<Span>, more: &[Span]) {
    spans.extend(more);
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let touches = next.start <= kept.end();
        if touches {
            *kept = Span::between(kept.start, kept.end().max(next.end()));
        }
        touches
    });
}
