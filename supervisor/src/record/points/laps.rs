//! Keeps track of the counted site at which each thread's next point may be named without hashes.

use trace_format::{Addr, Registers, ThreadId};

use crate::record::model::{SlowPath, Thread};
use crate::record::table::Table;

/// How often a thread is found elsewhere before it is taken to have left its loop.
const MOST_LOOKS: u8 = 3;

#[derive(Default)]
pub struct LapSites(Table<ThreadId, Standing>);

#[derive(Default)]
struct Standing {
    site: Option<Addr>,
    /// Its last point was dear, so it is to get a site.
    wants_site: bool,
    /// It did not come to its last site.
    has_strayed: bool,
    looks: u8,
    last_seen: Option<Box<Registers>>,
}

impl LapSites {
    pub fn note_dear_point(&self, thread: &Thread) {
        self.0.row(thread.id).wants_site = true;
    }

    pub fn note_counted_point(&self, thread: &Thread, site: Addr) {
        self.0.set(thread.id, Standing { site: Some(site), ..Standing::default() });
    }

    pub fn take_wish(&self, thread: &Thread) -> bool {
        self.0.get(thread.id).is_some_and(|mut it| std::mem::take(&mut it.wants_site))
    }

    /// Returns whether there is good hope that the thread's next point is named there.
    pub fn assign(&self, thread: &Thread, site: Addr) -> bool {
        let mut standing = self.0.row(thread.id);
        (standing.site, standing.looks) = (Some(site), 0);
        !standing.has_strayed
    }

    /// The site that a thread with these registers is to run on to, if it may yet come there.
    pub fn awaited(&self, thread: &Thread, registers: &Registers) -> Option<Addr> {
        let mut standing = self.0.get(thread.id)?;
        let site = standing.site.filter(|site| *site != registers.ip())?;
        // On a crowded machine it may not have run since the last look.
        let before = standing.last_seen.replace(Box::new(*registers));
        standing.looks += u8::from(before.as_deref() != Some(registers));
        if standing.looks > MOST_LOOKS {
            *standing = Standing { has_strayed: true, ..Standing::default() };
            return None;
        }
        Some(site)
    }

    /// While its trap is set, a thread must not pass the baton on unseen, or another would meet that trap.
    pub fn note_trap(&self, thread: &Thread, is_set: bool) {
        if self.0.get(thread.id).is_some() {
            thread.set_slow_path(SlowPath::AwaitedAtSite, is_set);
        }
    }

    pub fn note_rest(&self, thread: &Thread) {
        if let Some(mut standing) = self.0.get(thread.id) {
            standing.looks = 0;
        }
    }

    pub fn forget(&self, thread: &Thread) {
        self.0.remove(thread.id);
    }
}
