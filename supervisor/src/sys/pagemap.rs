//! The `PAGEMAP_SCAN` request on `/proc/PID/pagemap`, from Linux 6.7.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::{page_region, pm_scan_arg};
use syscalls::{Sysno, syscall};
use trace_format::{Addr, Span};

use super::checked;

/// `_IOWR('f', 16, struct pm_scan_arg)`.
const PAGEMAP_SCAN: usize = 0xc060_6610;

/// Which pages to report, in `PAGE_IS_*` bits, and what `PM_SCAN_*` flags ask to do with them.
#[derive(Clone, Copy, Default)]
pub struct Query {
    pub all_of: u32,
    pub any_of: u32,
    pub none_of: u32,
    pub flags: u32,
}

/// Appends the runs of matching pages in `range` to `found`.
pub fn scan(pagemap: &File, range: Span, query: Query, found: &mut Vec<Span>) -> io::Result<()> {
    let mut regions = [page_region { start: 0, end: 0, categories: 0 }; 256];
    let mut request = pm_scan_arg {
        size: size_of::<pm_scan_arg>() as u64,
        flags: query.flags.into(),
        start: range.start.0,
        end: range.end().0,
        walk_end: 0,
        vec: 0,
        vec_len: regions.len() as u64,
        max_pages: 0,
        category_inverted: query.none_of.into(),
        category_mask: (query.all_of | query.none_of).into(),
        category_anyof_mask: query.any_of.into(),
        return_mask: query.all_of.into(),
    };
    while request.start < request.end {
        request.vec = regions.as_mut_ptr() as u64;
        // SAFETY: the kernel writes to `request`, and to no more of `regions` than `vec_len` says.
        let count = checked(unsafe {
            syscall!(Sysno::ioctl, pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut request)
        })?;
        let span = |region: &page_region| Span::between(Addr(region.start), Addr(region.end));
        found.extend(regions[..count].iter().map(span));
        request.start = request.walk_end;
    }
    Ok(())
}
