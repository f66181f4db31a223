//! Puts what the lanes have tapped in the order of the trace.
//!
//! Nearly every program reads and writes something all the time. If each lane waited for its turn to
//! hand that on, as it does with output, the lanes would run one at a time. So a lane leaves its
//! blocks here and goes on. It waits only while more is held than memory should have to take.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use rrpage::replay::tap::Direction;

use super::coordinator::Lane;
use crate::replay::tap::Tapped;

const MAX_HELD_BYTES: usize = 128 << 20;

pub struct Merger {
    pub direction: Direction,
    /// The index of the first block that is held, so that most calls need no lock.
    earliest: AtomicU64,
    held: Mutex<Held>,
    sink: SyncSender<Tapped>,
}

#[derive(Default)]
struct Held {
    blocks: BTreeMap<u64, Tapped>,
    bytes: usize,
}

impl Merger {
    pub fn new(direction: Direction, sink: SyncSender<Tapped>) -> Self {
        Self { direction, earliest: u64::MAX.into(), held: Mutex::default(), sink }
    }

    /// Takes what a lane has tapped since it last moved.
    pub fn add(&self, lane: &Lane, blocks: Vec<Tapped>) {
        for block in blocks {
            let mut held = self.held();
            self.earliest.fetch_min(block.index, SeqCst);
            held.bytes += block.records.len();
            held.blocks.insert(block.index, block);
            let is_full = held.bytes > MAX_HELD_BYTES;
            drop(held);
            if is_full {
                lane.await_turn();
            }
        }
    }

    /// Hands on the blocks before `settled`, up to which every lane has played.
    pub fn release(&self, settled: u64) -> Result<()> {
        if self.earliest.load(SeqCst) >= settled {
            return Ok(());
        }
        let mut held = self.held();
        while let Some(first) = held.blocks.first_entry().filter(|first| *first.key() < settled) {
            let block = first.remove();
            held.bytes -= block.records.len();
            self.sink.send(block).map_err(|_| anyhow!("nobody reads the tap any more"))?;
        }
        self.earliest.store(held.blocks.keys().next().copied().unwrap_or(u64::MAX), SeqCst);
        Ok(())
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
