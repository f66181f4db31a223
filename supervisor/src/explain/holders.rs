//! Goes back to where a lock was taken by a thread that still holds it.

use std::collections::HashMap;

use anyhow::Result;
use linux_raw_sys::general::{FUTEX_CMD_MASK, FUTEX_WAIT};
use trace_format::Addr;

use super::allocator::Allocator;
use super::navigator::Navigator;
use super::place::Place;
use super::report::Site;
use super::survey::Called;
use super::writers::{self, Writer};

/// A lock's word is followed back through no more writes than this.
const MOST_WRITES: usize = 2000;

/// The word in which a lock shows that it is held.
#[derive(Clone, Copy)]
pub struct Lock {
    pub word: Addr,
    /// How many holds a value of the word stands for. A writer may count as many.
    holds: fn(u64) -> i64,
}

impl Lock {
    /// In glibc, musl and Rust, the word on which threads wait is zero while the mutex is free.
    pub fn mutex(word: Addr) -> Self {
        Self { word, holds: |value| (value != 0).into() }
    }

    /// The read-write lock that `call` waits for, from within these library functions.
    pub fn rwlock(nav: &Navigator, call: &Called, functions: &[String]) -> Result<Self> {
        let has = |word: &str| functions.iter().any(|name| name.contains(word));
        let (futex, is_musl) =
            (Addr(call.args[0]), call.args[1] as u32 & FUTEX_CMD_MASK as u32 == FUTEX_WAIT);
        let counted = |word, holds| Self { word, holds };
        if has("rwlock::") {
            // Rust's writers wait on the word after the count.
            let word = if has("write_contended") { futex - 4 } else { futex };
            return Ok(counted(word, |value| value as i64 & 0x3fff_ffff));
        }
        if is_musl {
            return Ok(counted(futex, |value| value as i64 & 0x7fff_ffff));
        }
        // glibc's count of readers comes first, then its two futex words, and later its writer's id.
        let start = Addr(futex.0 & !7) - 8;
        Ok(match nav.read(Place::memory(start + 24, 4))? {
            Some(0) | None => counted(start, |value| value as i64 >> 3),
            Some(_) => Self::mutex(start + 24),
        })
    }

    /// The holder is the last thread to have raised the count without lowering it afterwards.
    pub fn go_to_taking(self, nav: &mut Navigator) -> Result<Option<Site>> {
        let (mut place, allocator) = (Place::memory(self.word, 4), Allocator::default());
        let mut released = HashMap::new();
        for _ in 0..MOST_WRITES {
            let Some(after) = nav.read(place)?.filter(|value| (self.holds)(*value) != 0) else {
                break;
            };
            match writers::last(nav, &allocator, place, after)? {
                Writer::Instruction(..) | Writer::Syscall(..) => {}
                Writer::Moved(moved) => {
                    place = moved;
                    continue;
                }
                _ => break,
            }
            let Some(before) = nav.read(place)? else { break };
            let balance = released.entry(nav.thread).or_insert(0);
            *balance += (self.holds)(before) - (self.holds)(after);
            if *balance < 0 {
                return nav.site().map(Some);
            }
        }
        Ok(None)
    }
}
