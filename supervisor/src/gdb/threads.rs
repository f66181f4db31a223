//! The threads that gdb has met.
//!
//! gdb numbers threads as it meets them, and never gives a number out twice. A thread that left the
//! list would come back under a new number when the replay returned to its lifetime. So gdb is told
//! that such a thread is still there, though not alive.

use std::collections::HashMap;

use crate::debugger::ThreadInfo;

/// gdb reads the whole list at each stop, so beyond this many the earliest are forgotten.
const MAX_ABSENT: usize = 256;

pub struct KnownThread {
    pub info: ThreadInfo,
    pub is_alive: bool,
}

/// They are in the order in which gdb met them.
#[derive(Default)]
pub struct KnownThreads(Vec<KnownThread>);

impl KnownThreads {
    pub fn all(&self) -> &[KnownThread] {
        &self.0
    }

    /// Notes a thread that a stop names, which gdb meets before any other new one.
    pub fn meet(&mut self, info: ThreadInfo) {
        if !self.0.iter().any(|known| known.info.tid == info.tid) {
            self.0.push(KnownThread { info, is_alive: true });
        }
    }

    pub fn update(&mut self, alive: Vec<ThreadInfo>) {
        let mut places: HashMap<_, _> = self.0.iter().map(|it| it.info.tid).zip(0..).collect();
        self.0.iter_mut().for_each(|known| known.is_alive = false);
        let count = alive.len();
        for info in alive {
            match places.remove(&info.tid) {
                Some(place) => self.0[place] = KnownThread { info, is_alive: true },
                None => self.0.push(KnownThread { info, is_alive: true }),
            }
        }
        let mut excess = self.0.len().saturating_sub(count + MAX_ABSENT);
        self.0.retain(|known| {
            let is_dropped = !known.is_alive && excess > 0;
            excess -= usize::from(is_dropped);
            !is_dropped
        });
    }
}
