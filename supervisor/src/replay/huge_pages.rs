//! Moves memory that the program has filled to huge pages. A `fork` copies an entry for each page,
//! so this makes the checkpoints of a large heap far cheaper.

use std::collections::BTreeMap;
use std::io;

use linux_raw_sys::general::{MADV_COLLAPSE, PAGE_IS_FILE, PAGE_IS_HUGE, PAGE_IS_PRESENT};
use syscalls::Sysno;
use trace_format::{Addr, Span};

use crate::points::writable_mappings;
use crate::procfs::Pagemap;
use crate::sys::pagemap::{self, Query};
use crate::tracee::Stopped;

const HUGE_PAGE: u64 = 2 << 20;

/// For each place that could be a huge page, how often it has been found filled.
#[derive(Clone, Default)]
pub struct HugePages(BTreeMap<Addr, u32>);

impl HugePages {
    /// Takes only places that have been written all over since the last `fork`. So no memory is added
    /// or unshared, and the copying costs less than the page faults that came before it.
    pub fn collapse(&mut self, task: &mut Stopped) -> io::Result<()> {
        let (pagemap, mut runs) = (Pagemap::open(task.task())?, Vec::new());
        let none_of = PAGE_IS_FILE | PAGE_IS_HUGE;
        let small = Query { all_of: PAGE_IS_PRESENT, none_of, ..Query::default() };
        for mapping in writable_mappings(task.task())? {
            if mapping.inode == 0 && mapping.range.length >= HUGE_PAGE {
                pagemap::scan(&pagemap.0, mapping.range, small, &mut runs)?;
            }
        }
        for run in runs {
            let numbers = run.start.0.div_ceil(HUGE_PAGE)..run.end().0 / HUGE_PAGE;
            let places = numbers.map(|it| Span { start: Addr(it * HUGE_PAGE), length: HUGE_PAGE });
            for place in places.filter(|place| pagemap.is_exclusive(*place)) {
                let times = self.0.entry(place.start).or_default();
                *times += 1;
                // The first write after a `fork` splits a huge page again, so collapsing may never
                // pay off. A place that keeps coming back is therefore tried ever less often.
                if times.is_power_of_two() {
                    task.inject(Sysno::madvise, &[place.start.0, HUGE_PAGE, MADV_COLLAPSE.into()])?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::testing::Guest;

    fn kibibytes(guest: &Guest, field: &str) -> u64 {
        guest.task.proc().rollup_bytes(field).unwrap() >> 10
    }

    #[test]
    fn only_filled_and_unshared_memory_is_collapsed() {
        let mut guest = Guest::assemble(".bss; heap: .skip 16 << 20; .text; syscall");
        let heap = Addr(guest.symbol("heap").0.next_multiple_of(HUGE_PAGE));
        let task = guest.task.task();
        let fill = |place, length| task.write(heap + place * HUGE_PAGE, &vec![1; length]);
        fill(0, 2 << 20).unwrap();
        let _checkpoint = guest.fork();
        fill(1, 4 << 20).unwrap();
        fill(3, 1 << 20).unwrap();
        let (huge, all) = (kibibytes(&guest, "AnonHugePages"), kibibytes(&guest, "Anonymous"));
        if huge > 0 || HugePages::default().collapse(&mut guest.task).is_err() {
            skip!("this kernel gives huge pages always, or not on request");
        }
        assert_eq!(kibibytes(&guest, "AnonHugePages"), 4 << 10);
        assert_eq!(kibibytes(&guest, "Anonymous"), all);
    }
}
