//! What is known of the next point, and the search for it.
//!
//! A `Point` comes after the events that help to name it: the `PageHashes` of its memory, or its
//! count of `Branches` or `Laps`. Those are collected here. When the point is the next event, they become a
//! search, which the executor carries out. A debugger may stop the thread on the way any number of
//! times, so the search is kept until the thread has arrived, and checkpoints hold it.
//!
//! Where a count names the point and this machine has a counter too, the thread may first run most
//! of the way natively. A `Checksum` uses up the collected hashes as a point does.

use std::cell::LazyCell;
use std::io::{self, Write};
use std::rc::Rc;
use std::sync::Once;

use anyhow::{Result, ensure};
use trace_format::{Bytes, Pairs, Point};

use super::address_space::AddressSpace;
use super::approach::approach;
use super::error::{damaged, mismatch};
use super::thread::ReplayedThread;
use crate::counter::{self, Counter};
use crate::cpu::Relayout;
use crate::executor::Counted;
use crate::points::{self, PageHashes, Search};

/// This is enough for 64 GiB of pages of which no two are neighbours.
const MAX_PAGE_HASHES: usize = 1 << 24;

/// Only a trace with counted points pays for the counter's self-test.
type LazyCounter = LazyCell<Option<Rc<dyn Counter>>>;

#[derive(Clone)]
pub struct PointFinder {
    hashes: PageHashes,
    count: Option<(Counted, u64)>,
    search: Option<Search>,
    counter: Rc<LazyCounter>,
}

impl PointFinder {
    pub fn new(may_use_counter: bool) -> Self {
        let counter =
            LazyCounter::new(if may_use_counter { || counter::find().ok() } else { || None });
        Self { hashes: PageHashes::default(), count: None, search: None, counter: counter.into() }
    }

    pub fn clear(&mut self) {
        (self.hashes, self.count, self.search) = Default::default();
    }

    pub fn add_hashes(&mut self, pairs: Pairs) -> Result<()> {
        let count = self.hashes.count() + pairs.iter().len();
        ensure!(count <= MAX_PAGE_HASHES, damaged("a point has too many hashes"));
        self.hashes.extend(pairs);
        Ok(())
    }

    /// Says so once, whether or not the program's output is shown.
    pub fn warn_of_lost_hashes(&self, event: u64) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            let _ = writeln!(
                io::stderr(),
                "backspin: warning: event {event} may be replayed at too early a moment: the \
                 recorder's copy of the memory was killed, as happens when memory runs short"
            );
        });
    }

    pub fn set_count(&mut self, counted: Counted, count: u64) {
        self.count = Some((counted, count));
    }

    pub fn verify_checksum(&mut self, space: &AddressSpace) -> Result<()> {
        let host = space.host_to_read();
        points::verify_checksum(host.task(), host.memory(), &self.hashes)
            .map_err(|pages| mismatch("the recorded memory", pages))?;
        self.hashes = PageHashes::default();
        Ok(())
    }

    /// Starts the search for `point`, unless it is under way. `relayout` converts its `xsave` area.
    pub fn begin(
        &mut self,
        mut point: Point,
        relayout: &Relayout,
        thread: &mut ReplayedThread,
        space: &mut AddressSpace,
    ) -> Result<()> {
        if self.search.is_some() {
            return Ok(());
        }
        let passed = if let Some((Counted::Branches, goal)) = self.count
            && let Some(counter) = &**self.counter
        {
            approach(thread, space, &**counter, goal)?
        } else {
            0
        };
        point.registers.rip = space.patches().origin(point.registers.ip()).0;
        let (area, hashes) = (relayout.apply(point.extended.0), std::mem::take(&mut self.hashes));
        let mut search = Search::new(&Point { extended: Bytes(&area), ..point }, hashes);
        if let Some((counted, count)) = self.count.take() {
            space.parts()?.1.count_from(counted, passed);
            search = search.by_count(count);
        } else {
            search = search.also_inside_strings(space.host_to_read().memory());
        }
        self.search = Some(search);
        Ok(())
    }

    pub fn search(&mut self) -> Option<&mut Search> {
        self.search.as_mut()
    }

    /// The thread is at the point.
    pub fn finish(&mut self) {
        self.search = None;
    }
}
