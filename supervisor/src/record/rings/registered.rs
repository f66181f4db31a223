//! The files and buffers that are registered with an `io_uring`.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::__NR_dup2;
use rrpage::record::BoardRing;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, getrlimit};
use trace_format::syscalls::uring::REGISTERED_FILE;
use trace_format::{Addr, Bytes, Completion, Event, Span, Stream};
use zerocopy::IntoBytes;

use super::home::{Caller, Home};
use super::request::KnownFile;
use crate::procfs::ProcDir;
use crate::record::files;

/// In an update, this descriptor leaves its slot as it is.
const SKIP: i32 = -2;

pub struct Registered {
    /// The address space that set the ring up, and the ring's place on its board if there was one.
    creator: Rc<Home>,
    position: Option<usize>,
    files: Vec<Rc<KnownFile>>,
    buffers: Vec<Span>,
}

impl Registered {
    pub fn new(creator: &Rc<Home>, position: Option<usize>) -> Self {
        Self { creator: creator.clone(), position, files: Vec::new(), buffers: Vec::new() }
    }

    /// What the one fast path that may submit to the ring knows of it.
    pub fn board(&self) -> Option<&BoardRing> {
        self.creator.board.rings.get(self.position?)
    }

    pub fn creator(&self) -> &Rc<Home> {
        &self.creator
    }

    pub fn file(&self, index: u32) -> Rc<KnownFile> {
        self.files.get(index as usize).cloned().unwrap_or_default()
    }

    /// `link` leads to the file for now. With none, the slot is empty or has a new socket.
    pub fn set_file(&mut self, index: u32, link: Option<&Path>, stream: Option<Stream>) {
        let status = link.and_then(|link| fs::metadata(link).ok());
        let mut file = KnownFile { stream, ..KnownFile::default() };
        if let Some(link) = link.filter(|_| status.as_ref().is_none_or(|it| it.is_file())) {
            // Half of the descriptors are left for what recording cannot do without.
            let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
            let handle = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            file._handle = handle.ok().filter(|it| (it.as_raw_fd() as u64) < most);
            file.link = match &file._handle {
                Some(handle) => {
                    ProcDir::own().path(format_args!("fd/{}", handle.as_raw_fd())).into()
                }
                None => fs::canonicalize(link).unwrap_or_else(|_| link.into()),
            };
        }
        let identity = match status {
            None if link.is_none() => [0, 0],
            // That may be a process's memory.
            Some(it) if stream.is_none() && (it.len(), it.blksize()) != (0, 1024) => {
                [it.dev(), it.ino()]
            }
            _ => [0, BoardRing::SPECIAL],
        };
        if let Some(entry) = self.board().and_then(|it| it.files.get(index as usize)) {
            entry.iter().zip(identity).for_each(|(word, value)| word.store(value, Relaxed));
        }
        // The kernel has no more slots than this.
        if index < 1 << 20 {
            self.files.resize(self.files.len().max(index as usize + 1), Rc::default());
            self.files[index as usize] = Rc::new(file);
        }
    }

    /// For `count` descriptors at `array`, which go to the slots from `first` on.
    pub fn update_files(&mut self, caller: &Caller, first: u32, array: u64, count: u32) {
        let (task, mut descriptors) =
            (caller.stopped.task(), vec![0i32; count.min(1 << 20) as usize]);
        let Some(witness) = caller.witness else { return };
        if !caller.home.read(Addr(array), descriptors.as_mut_bytes()) {
            return;
        }
        for (index, fd) in (first..=u32::MAX).zip(descriptors).filter(|(_, fd)| *fd != SKIP) {
            let Ok(fd) = u32::try_from(fd) else {
                if (index as usize) < self.files.len() {
                    self.set_file(index, None, None);
                }
                continue;
            };
            self.set_file(index, Some(&files::link(task, fd)), witness.stream_at(fd));
            let slot = REGISTERED_FILE + u64::from(index);
            let (args, result, name) = ([fd.into(), slot, 0, 0], slot as i64, Bytes(&[]));
            witness.log(
                task,
                &Event::Completion(Completion { number: __NR_dup2, args, result, name }),
            );
        }
    }

    pub fn clear_files(&mut self) {
        self.files.clear();
        self.board()
            .iter()
            .flat_map(|it| it.files.as_flattened())
            .for_each(|it| it.store(0, Relaxed));
    }

    pub fn covers(&self, index: u16, span: Span) -> bool {
        let buffer = self.buffers.get(usize::from(index));
        buffer.is_some_and(|it| it.length != 0 && it.start <= span.start && span.end() <= it.end())
    }

    /// For `count` `iovec`s at `array`, which go to the slots from `first` on.
    pub fn update_buffers(&mut self, home: &Home, first: u32, array: u64, count: u32) {
        let mut vectors = vec![[0u64; 2]; count as usize];
        home.read(Addr(array), vectors.as_mut_bytes());
        let empty = Span { start: Addr::NULL, length: 0 };
        self.buffers.resize(self.buffers.len().max(first as usize + vectors.len()), empty);
        for (index, [start, length]) in (first as usize..).zip(vectors) {
            self.buffers[index] = Span { start: Addr(start), length };
            if let Some(entry) = self.board().and_then(|it| it.buffers.get(index)) {
                entry
                    .iter()
                    .zip([start, length])
                    .for_each(|(word, value)| word.store(value, Relaxed));
            }
        }
    }

    pub fn clear_buffers(&mut self) {
        self.buffers.clear();
        self.board()
            .iter()
            .flat_map(|it| it.buffers.as_flattened())
            .for_each(|it| it.store(0, Relaxed));
    }
}
