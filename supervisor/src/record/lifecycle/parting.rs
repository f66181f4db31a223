//! What others can see of a thread that leaves its address space, such as the kernel's writes for it.

use std::io;

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};
use trace_format::{Addr, Span};

use crate::points::writable_mappings;
use crate::procfs::Pagemap;
use crate::record::call::writable_start;
use crate::record::model::{Thread, Threads};
use crate::tracee::Task;
use crate::{faults, sys};

/// Every page that the thread's process has touched, may write to, and shares with another.
pub fn shared_pages(thread: &Thread, threads: &Threads) -> io::Result<Vec<Span>> {
    let (pagemap, mut touched) = (Pagemap::open(thread.task())?, Vec::new());
    let shares_all = threads.has_foreign_sharer(thread);
    for mapping in writable_mappings(thread.task())?.iter().filter(|it| it.shared || shares_all) {
        pagemap.resident(mapping, &mut touched)?;
    }
    Ok(touched)
}

/// The words that the kernel will write, with their new values.
pub fn parting_writes(task: Task, clear_child_tid: Addr) -> io::Result<Vec<(Addr, u32)>> {
    let released = robust_futexes(task)?
        .into_iter()
        .map(|(address, value)| (address, value & FUTEX_WAITERS | FUTEX_OWNER_DIED));
    let cleared = Some((clear_child_tid, 0)).filter(|(address, _)| !address.is_null());
    let mut writes = Vec::new();
    for (start, value) in released.chain(cleared) {
        if writable_start(task, Span { start, length: 4 })?.length == 4 {
            writes.push((start, value));
        }
    }
    Ok(writes)
}

/// The robust futexes that a task holds, with their values.
pub fn robust_futexes(task: Task) -> io::Result<Vec<(Addr, u32)>> {
    faults::as_one(|| Ok(walk_robust_list(task)))
}

/// It stops at a bad pointer, as the kernel does.
fn walk_robust_list(task: Task) -> Vec<(Addr, u32)> {
    let Ok(head) = sys::query::robust_list(task.0) else { return Vec::new() };
    let Ok([first, offset, pending]) = task.read_value::<[u64; 3]>(head) else { return Vec::new() };
    // The low bit of a link marks a priority-inheriting futex.
    let entry =
        |link: u64| Some(Addr(link & !1)).filter(|entry| *entry != head && !entry.is_null());
    let listed =
        std::iter::successors(entry(first), |current| entry(task.read_value(*current).ok()?));
    let words =
        listed.take(ROBUST_LIST_LIMIT as usize).chain(entry(pending)).map(|entry| entry + offset);
    let words: Vec<_> = words
        .filter_map(|address| Some((address, task.read_value::<u32>(address).ok()?)))
        .collect();
    let own_tid = words.first().and_then(|_| task.tid_in_own_namespace().ok());
    words.into_iter().filter(|(_, value)| Some(value & FUTEX_TID_MASK) == own_tid).collect()
}
