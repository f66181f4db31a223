//! Keeps the recorder's resident memory small. The logs that it reads count towards that, and a
//! program with many busy processes has many logs.

use std::collections::HashMap;

use crate::sys;

/// A log is reused from its start once it holds about this much.
const ONE_LOG: usize = 2 << 20;
const LIMIT: usize = 8 * ONE_LOG;

#[derive(Default)]
pub struct ResidentLogs {
    /// By the slot of the log's group.
    read: HashMap<u32, usize>,
    total: usize,
}

impl ResidentLogs {
    pub fn note_read(&mut self, log: u32, bytes: usize) {
        let read = self.read.entry(log).or_default();
        let more = bytes.min(ONE_LOG - *read);
        *read += more;
        self.total += more;
        if self.total > LIMIT {
            sys::arena::forget_pages();
            *self = Self::default();
        }
    }
}
