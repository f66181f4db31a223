//! Knows which pages of a large heap are still as the last whole snapshot has them, so that the next
//! need not read those. That takes the kernel's record of written pages, which points use too.

use std::io;
use std::rc::Rc;

use trace_format::Span;

use crate::points::Written;
use crate::record::model::{SpaceId, Thread};
use crate::record::points::Points;
use crate::record::table::Table;
use crate::spans;
use crate::tracee::Stopped;

/// The twin of a smaller heap is quick to make and to read.
pub const SMALLEST_TRACKED: u64 = 32 << 20;

pub struct Changes {
    points: Rc<Points>,
    heaps: Table<SpaceId, Heap>,
}

struct Heap {
    written: Written,
    base: Base,
    /// How much the latest attempt found written.
    last_written: u64,
}

/// What the last whole snapshot has of the heap as it was at the latest attempt.
enum Base {
    All,
    /// That attempt has not succeeded.
    Only(Vec<Span>),
}

/// The part of a heap that a snapshot need not read.
#[derive(Default)]
pub struct Unchanged {
    pub spans: Vec<Span>,
    /// About how much is left to read, unless an attempt to do so has just failed.
    pub rest: Option<u64>,
}

impl Changes {
    pub fn new(points: Rc<Points>) -> Self {
        Self { points, heaps: Table::default() }
    }

    /// Comes at each attempt, for each address space, while its threads are still.
    pub fn take_unchanged(&self, thread: &Thread) -> io::Result<Unchanged> {
        let space = thread.space().id;
        let Some(mut heap) = self.heaps.remove(space) else { return Ok(Unchanged::default()) };
        let Some(now) = self.points.take_unwritten(thread, &heap.written)? else {
            return Ok(Unchanged::default());
        };
        let (spans, rest) = match &heap.base {
            Base::All => (now.spans, Some(now.written_bytes)),
            Base::Only(old) => (spans::split(&now.spans, old).0, None),
        };
        (heap.base, heap.last_written) = (Base::Only(spans.clone()), now.written_bytes);
        self.heaps.set(space, heap);
        Ok(Unchanged { spans, rest })
    }

    pub fn is_tracked(&self, space: SpaceId) -> bool {
        self.heaps.get(space).is_some()
    }

    /// Starts to track an address space, during an attempt. It may inject syscalls.
    pub fn track(&self, thread: &Rc<Thread>, stopped: &mut Stopped) -> io::Result<()> {
        if let Some(written) = self.points.track_writes(thread, stopped)? {
            let heap = Heap { written, base: Base::Only(Vec::new()), last_written: 0 };
            self.heaps.set(thread.space().id, heap);
        }
        Ok(())
    }

    /// How much the next snapshot is likely to have to read, if the last has succeeded.
    pub fn expected(&self, space: SpaceId) -> Option<u64> {
        self.heaps.get(space).filter(|it| matches!(it.base, Base::All)).map(|it| it.last_written)
    }

    /// For when the latest attempt has given a whole snapshot.
    pub fn note_taken(&self) {
        for space in self.heaps.select(|space, _| Some(space)) {
            self.heaps.get(space).into_iter().for_each(|mut heap| heap.base = Base::All);
        }
    }

    pub fn forget_all_but(&self, lives: &dyn Fn(SpaceId) -> bool) {
        let gone = self.heaps.select(|space, _| (!lives(space)).then_some(space));
        gone.into_iter().for_each(|space| drop(self.heaps.remove(space)));
    }
}
