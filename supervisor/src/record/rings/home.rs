//! The address space that a request belongs to, and a thread of it that is making a call.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use rrpage::layout::{BOARD, RESERVED};
use rrpage::record::{Board, BoardRing};
use rustix::io::Errno;
use trace_format::{Addr, MAX_PAYLOAD, PAGE_SIZE, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::mirror::{self, Mirror};
use super::witness::{View, Viewer, Witness};
use crate::record::arena::map_part;
use crate::sys::arena::{Shared, create};
use crate::tracee::{Memory, Stopped, Task};

pub struct Home {
    /// The task through which it is reached. `None` once they have all left it.
    pub task: Cell<Option<Task>>,
    pub memory: Memory,
    pub mirror: Mirror,
    pub board: Shared<Board>,
    /// The board's file, until the address space has mapped that.
    undelivered: Cell<Option<OwnedFd>>,
}

impl Home {
    pub fn new(task: Task) -> io::Result<Self> {
        let file = create(size_of::<Board>())?;
        Ok(Self {
            task: Some(task).into(),
            memory: Memory::open(task)?,
            mirror: Mirror::new()?,
            board: Shared::map(&file, 0)?,
            undelivered: Some(file).into(),
        })
    }

    pub fn deliver_board(&self, stopped: &mut Stopped) -> io::Result<()> {
        let Some(file) = self.undelivered.take() else { return Ok(()) };
        let range = Span { start: BOARD, length: size_of::<Board>() as u64 };
        map_part(stopped, &self.memory, file.as_fd(), 0, range, PROT_READ | PROT_WRITE).map(drop)
    }

    /// Makes a place on the board ready for another ring.
    pub fn clear_board_ring(&self, position: usize) {
        let start = std::mem::offset_of!(Board, rings) + position * size_of::<BoardRing>();
        // Only giving the pages back can fail, and this is shared memory.
        let _ = self.board.wipe(start..start + size_of::<BoardRing>());
    }

    /// Like the next two, it says whether the program could have done so.
    pub fn read(&self, address: Addr, into: &mut [u8]) -> bool {
        match self.task.get().map(|task| task.read(address, into)) {
            Some(Err(error)) if is_closed(&error) => self.memory.peek(address, into) == into.len(),
            outcome => matches!(outcome, Some(Ok(()))),
        }
    }

    pub fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.read(Addr(address), value.as_mut_bytes()).then_some(value)
    }

    pub fn write(&self, address: Addr, bytes: &[u8], witness: Option<&dyn Witness>) -> bool {
        let span = Span { start: address, length: bytes.len() as u64 };
        let is_written = self.write_unlogged(address, bytes);
        if let (true, Some(witness), Some(task)) = (is_written, witness, self.task.get()) {
            witness.log_written(task, span, bytes);
        }
        is_written
    }

    fn write_unlogged(&self, address: Addr, bytes: &[u8]) -> bool {
        match self.task.get().map(|task| task.write(address, bytes)) {
            _ if RESERVED.contains(address) => false,
            Some(Err(error)) if is_closed(&error) => self.memory.poke(address, bytes).is_ok(),
            outcome => matches!(outcome, Some(Ok(()))),
        }
    }

    /// Copies what the kernel has written from the mirror, up to any page that the program could not
    /// write. Returns how much that was.
    pub fn deliver(&self, span: Span, witness: Option<&dyn Witness>) -> u64 {
        let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
        let (mut end, mut most, mut last) = (span.start, buffer.len() as u64, 0);
        while end < span.end() {
            let piece = &mut buffer[..(span.end() - end).min(most) as usize];
            if self.mirror.read(end, piece).is_ok() && self.write_unlogged(end, piece) {
                (end, last) = (end + piece.len() as u64, piece.len());
                most = if most <= PAGE_SIZE { PAGE_SIZE.min(buffer.len() as u64) } else { most };
            } else if most > PAGE_SIZE - end.0 % PAGE_SIZE {
                most = PAGE_SIZE - end.0 % PAGE_SIZE;
            } else {
                last = 0;
                break;
            }
        }
        if let (true, Some(witness), Some(task)) = (end > span.start, witness, self.task.get()) {
            witness.log_written(task, Span::between(span.start, end), &buffer[..last]);
        }
        end - span.start
    }

    /// Copies the other way, as far as that can be read.
    pub fn reflect(&self, span: Span) -> io::Result<()> {
        let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
        for offset in (0..span.length).step_by(MAX_PAYLOAD) {
            let wanted = (span.length - offset).min(MAX_PAYLOAD as u64) as usize;
            let length = self.memory.peek(span.start + offset, &mut buffer[..wanted]);
            self.mirror.write(span.start + offset, &buffer[..length])?;
            if length < wanted {
                break;
            }
        }
        Ok(())
    }
}

/// Once the trace has ended, a process may stop being dumpable. Only a handle then reaches it.
fn is_closed(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::PERM)
}

/// A thread that is stopped where calls can be injected.
pub struct Caller<'a> {
    pub stopped: &'a mut Stopped,
    pub home: &'a Rc<Home>,
    pub witness: Option<&'a dyn Witness>,
}

/// No program has memory at the bottom, so that part of the mirror is free for the recorder's arguments.
const SPARE: Span = Span { start: Addr::NULL, length: PAGE_SIZE };

pub fn is_mirrored(span: Span) -> bool {
    span.length != 0
        && !span.overlaps(SPARE)
        && !span.overlaps(RESERVED)
        && span.end() < mirror::END
}

impl<'a> Caller<'a> {
    pub fn viewer(&self, view: View) -> Viewer<'a> {
        Viewer { task: self.stopped.task(), view, witness: self.witness }
    }

    /// What the kernel gets in place of the start of `span`. It is null for what no program could write.
    pub fn expose(&mut self, span: Span) -> io::Result<u64> {
        if is_mirrored(span) { self.place_of(span) } else { Ok(0) }
    }

    /// The same for a structure, which the kernel is to find with these contents.
    pub fn expose_copy(&mut self, home: u64, bytes: &[u8]) -> io::Result<u64> {
        let place = self.expose(Span { start: Addr(home), length: bytes.len() as u64 })?;
        if place != 0 {
            self.home.mirror.write(Addr(home), bytes)?;
        }
        Ok(place)
    }

    /// A place for the argument of an injected call. `make` is told the place.
    pub fn spare(&mut self, make: &dyn Fn(u64) -> [u64; 8]) -> io::Result<u64> {
        let place = self.place_of(SPARE)?;
        self.home.mirror.write(SPARE.start, make(place).as_bytes()).map(|()| place)
    }

    fn place_of(&mut self, span: Span) -> io::Result<u64> {
        let window = self.home.mirror.window(self.stopped, &self.home.memory, span)?;
        self.home.board.window(span.start).set(window);
        Ok(window.place + (span.start.0 - window.home))
    }

    /// For something that would work natively, and is about to fail.
    pub fn warn_of_refusal(&self, what: std::fmt::Arguments) {
        self.witness.inspect(|it| {
            it.warn(format!("refused the program's {what}, which cannot be recorded"))
        });
    }
}
