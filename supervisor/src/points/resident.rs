//! Which of a process's pages it may ever have written. No other page is read, so a huge sparse
//! mapping stays sparse.

use std::io;

use linux_raw_sys::general::PROT_WRITE;
use trace_format::Span;

use crate::procfs::Pagemap;
use crate::procfs::maps::{self, Mapping};
use crate::tracee::Task;

/// The program's writable mappings, in order.
pub fn writable_mappings(task: Task) -> io::Result<Vec<Mapping>> {
    let mut mappings = maps::read(task)?;
    mappings.retain(|it| it.protection & PROT_WRITE != 0 && !it.is_recorders());
    Ok(mappings)
}

/// Every page that the program may have written, in order.
pub fn all(task: Task) -> io::Result<Vec<Span>> {
    let (pagemap, mut found) = (Pagemap::open(task)?, Vec::new());
    for mapping in writable_mappings(task)? {
        pagemap.resident(&mapping, &mut found)?;
    }
    Ok(found)
}
