//! Finds the programs that can be replayed apart from all others.
//!
//! All that one program learns of another is in its own events, except what the other stores to
//! shared memory. So a program is independent unless it maps an object that another maps too, and
//! that somebody maps shared.

use std::collections::{BTreeMap, BTreeSet};

use trace_format::{Backing, Event, ObjectId, ThreadId};

use crate::trace::Trace;

/// Bounds the memory that a trace can make this take.
const MAX_NOTES: usize = 1 << 20;

/// `None` if the answer is no longer wanted, or there is too much to keep track of.
pub fn independent_programs(trace: &Trace, is_over: impl Fn() -> bool) -> Option<BTreeSet<u64>> {
    let (mut cursor, mut current) = (trace.cursor(), ThreadId(1));
    let mut programs = BTreeSet::new();
    let mut program_of = BTreeMap::new();
    let mut views = BTreeSet::<(ObjectId, u64)>::new();
    let mut shared = BTreeSet::new();
    for (index, entry) in (trace.first_index()..).zip(std::iter::from_fn(|| cursor.read().ok()?)) {
        match entry.event() {
            Event::Switch(thread) => current = thread,
            Event::Exec(_) => {
                programs.insert(index);
                program_of.insert(current, index);
            }
            Event::Spawn(spawn) => {
                program_of.insert(spawn.thread, *program_of.get(&current)?);
            }
            Event::Exit { .. } => _ = program_of.remove(&current),
            Event::Map { backing, .. } => {
                if let Backing::Private { object, .. } | Backing::Shared { object, .. } = backing {
                    views.insert((object, *program_of.get(&current)?));
                    shared.extend(matches!(backing, Backing::Shared { .. }).then_some(object));
                }
            }
            _ => {}
        }
        if is_over() || programs.len() + program_of.len() + views.len() > MAX_NOTES {
            return None;
        }
    }
    for object in shared {
        let viewers = views.range((object, 0)..=(object, u64::MAX));
        if viewers.clone().nth(1).is_some() {
            viewers.for_each(|(_, program)| _ = programs.remove(program));
        }
    }
    Some(programs)
}
