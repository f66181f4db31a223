//! `--points=rcb`: keeps each thread's count of branches. Where there is none, state names the point.

use std::io;

use trace_format::Addr;

use crate::counter::Stretch;
use crate::points::count_is_unique_at;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::tracee::is_gone;

/// How many ticks of the clock a point waits for a place where a count can name it.
const MOST_POSTPONEMENTS: u8 = 8;

#[derive(Default)]
pub struct Branches {
    stretch: Option<Stretch>,
    postponements: u8,
}

impl Branches {
    pub fn are_counted(&self) -> bool {
        self.stretch.is_some()
    }
}

impl Thread {
    /// Whether to let it run on, and interrupt it again, rather than hash its memory here.
    pub fn postpones_point(&mut self, ip: Addr) -> bool {
        let postpones = self.branches.are_counted()
            && self.branches.postponements < MOST_POSTPONEMENTS
            && !count_is_unique_at(&self.space.memory, ip);
        self.branches.postponements += u8::from(postpones);
        postpones
    }
}

impl Recorder {
    /// For a thread at rest.
    pub fn count_branches_afresh(&mut self, thread: &mut Thread) {
        let Some(counter) = &self.options.counter else { return };
        let (task, old) = (thread.task, std::mem::take(&mut thread.branches).stretch);
        let stretch = old.map_or_else(|| Stretch::new(counter.clone(), &task.assume_stopped()), Ok);
        let begun =
            stretch.and_then(|mut stretch| stretch.begin(&task.assume_stopped()).map(|()| stretch));
        thread.branches.stretch = self.unless_counter_failed(begun);
    }

    /// The count that names the moment of a thread that is stopped at `ip`, if one does.
    pub fn branches_to(&mut self, thread: &Thread, ip: Addr) -> Option<u64> {
        let stretch = thread.branches.stretch.as_ref()?;
        let branches =
            self.unless_counter_failed(stretch.branches(&thread.task.assume_stopped()))?;
        count_is_unique_at(&thread.space.memory, ip).then_some(branches)
    }

    fn unless_counter_failed<T>(&mut self, result: io::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && !is_gone(error)
        {
            self.journal.warn(format!(
                "a thread's branch counter failed: {error}. Its points are named by state instead"
            ));
        }
        result.ok()
    }
}
