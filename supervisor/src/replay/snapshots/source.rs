//! A replay as the source of a snapshot.

use std::io;

use trace_format::ThreadId;

use crate::replay::{ReplayedThread, Replayer};
use crate::trace::snapshots::{Sink, Source, Target, ThreadState, Wanted};
use crate::tracee::contents::{read_file_pages, read_own_pages};

/// The replayer is between events.
pub struct Replayed<'a>(pub &'a Replayer);

impl Replayed<'_> {
    fn known(&self, id: ThreadId) -> io::Result<&ReplayedThread> {
        self.0.processes().thread(id).ok_or_else(|| io::Error::other("a thread is missing"))
    }
}

impl Source for Replayed<'_> {
    fn thread(&self, id: ThreadId) -> io::Result<ThreadState> {
        let thread = self.known(id)?;
        Ok(ThreadState {
            registers: thread.registers,
            extended: self.0.as_recorded(&thread.extended),
            name: Some(thread.name.to_vec()),
            ignored_signals: thread.ignored_signals,
        })
    }

    fn read(&mut self, wanted: &mut Wanted, sink: Sink) -> io::Result<()> {
        for (thread, ranges) in &wanted.spaces {
            let task = self.0.processes().space_of(self.known(*thread)?).host_to_read().task();
            read_own_pages(task, ranges, &mut |at, pages| sink(Target::Space(*thread), at, pages))?;
        }
        for object in &wanted.objects {
            let file = self.0.objects().file_to_map(object.id).map_err(io::Error::other)?;
            for pages in &object.changed {
                let target = Target::Object(object.id);
                read_file_pages(file, pages.clone(), &mut |at, pages| sink(target, at, pages))?;
            }
        }
        Ok(())
    }
}
