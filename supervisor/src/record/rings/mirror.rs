//! A stand-in for each byte of an address space, for the kernel to write to.
//!
//! It is one sparse file, in which the offset of a byte is the address of its home. So buffers keep their
//! alignment, and those that overlap still do. The address space maps the parts that it needs as *windows*.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use rrpage::layout::WINDOWS;
use rrpage::record::Window;
use rustix::fs::{FallocateFlags, fallocate};
use trace_format::{Addr, Span};

use crate::record::arena::map_part;
use crate::sys::arena::create;
use crate::tracee::{Memory, Stopped};

/// No address of a program is as high.
pub const END: Addr = Addr(1 << 56);
/// A mirror that holds more than this is worth trimming.
const MOST_KEPT: u64 = 64 << 20;

pub struct Mirror {
    file: File,
    /// In the order of their places.
    windows: RefCell<Vec<Window>>,
}

impl Mirror {
    pub fn new() -> io::Result<Self> {
        Ok(Self { file: create(END.0 as usize)?.into(), windows: RefCell::default() })
    }

    /// A window that shows all of `span`. Making one takes a thread that can make calls.
    pub fn window(&self, stopped: &mut Stopped, memory: &Memory, span: Span) -> io::Result<Window> {
        let mut windows = self.windows.borrow_mut();
        let showing = windows.iter().filter(|it| it.place_of(span).is_some());
        if let Some(window) = showing.max_by_key(|it| it.length) {
            return Ok(*window);
        }
        let home = span.start.0 / Window::GRANULE * Window::GRANULE;
        let length = span.end().0.next_multiple_of(Window::GRANULE) - home;
        let (mut place, mut position) = (WINDOWS.start.0, 0);
        while let Some(next) = windows.get(position).filter(|next| next.place - place < length) {
            (place, position) = (next.place + next.length, position + 1);
        }
        if place + length > WINDOWS.end().0 {
            return Err(io::Error::other("its asynchronous I/O uses too much memory at once"));
        }
        let range = Span { start: Addr(place), length };
        map_part(stopped, memory, self.file.as_fd(), home, range, PROT_READ | PROT_WRITE)?;
        windows.insert(position, Window { home, length, place });
        Ok(windows[position])
    }

    pub fn read(&self, home: Addr, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(into, home.0)
    }

    pub fn write(&self, home: Addr, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, home.0)
    }

    pub fn is_large(&self) -> bool {
        self.file.metadata().is_ok_and(|it| it.blocks() * 512 > MOST_KEPT)
    }

    pub fn is_short_of_room(&self) -> bool {
        self.windows.borrow().iter().map(|it| it.length).sum::<u64>() > WINDOWS.length / 2
    }

    /// Frees the pages outside `busy`, and the places of windows too if they are running out.
    pub fn trim(&self, mut busy: Vec<Span>) {
        if self.is_short_of_room() {
            let is_busy = |it: &Window| busy.iter().any(|span| it.place_of(*span).is_some());
            self.windows.borrow_mut().retain(is_busy);
        }
        busy.sort_unstable_by_key(|span| span.start);
        let mut free = Addr::NULL;
        for span in busy.into_iter().chain([Span { start: END, length: 0 }]) {
            if free < span.start.page_down() {
                let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = fallocate(&self.file, mode, free.0, span.start.page_down() - free);
            }
            free = free.max(span.end().page_up());
        }
    }
}
