//! What the program writes to the recorder's stdout and stderr, which replay repeats.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use rrpage::record::{Arena, Class};
use rustix::fs::{FileType, fstat, makedev};
use trace_format::syscalls::{FileChange, Handler};
use trace_format::{Bytes, Event, Stream, digest_bytes};

use super::Call;
use crate::record::mapping::files::{self, FileId};
use crate::record::model::Thread;
use crate::record::recorder::Recorder;

const STREAMS: [(u32, Stream); 2] = [(1, Stream::Stdout), (2, Stream::Stderr)];

/// The files behind the recorder's stdout and stderr.
pub struct Streams {
    open: Vec<(u32, Class)>,
    /// Any descriptor for one of these files is that stream, as after opening `/dev/stdout`.
    files: Vec<(FileId, Stream)>,
}

impl Streams {
    pub fn inherited() -> Self {
        let mut streams = Self { open: Vec::new(), files: Vec::new() };
        for ((fd, stream), handle) in
            STREAMS.into_iter().zip([rustix::stdio::stdout(), rustix::stdio::stderr()])
        {
            let Ok(status) = fstat(handle) else { continue };
            streams.open.push((fd, Class::Output(stream)));
            let is_null = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice
                && status.st_rdev == makedev(1, 3);
            if !is_null {
                streams
                    .files
                    .push((FileId { device: status.st_dev, inode: status.st_ino }, stream));
            }
        }
        streams
    }

    pub fn watch(&self, arena: &Arena) {
        self.files.iter().for_each(|(file, _)| arena.watched.insert(file.device, file.inode));
        let are_one = matches!(self.files[..], [(stdout, _), (stderr, _)] if stdout == stderr);
        arena.streams_are_one.store(are_one, Relaxed);
    }

    /// The first process's descriptors for them.
    pub fn descriptors(&self) -> impl Iterator<Item = (u32, Class)> {
        self.open.iter().copied()
    }

    pub fn stream_of(&self, file: FileId) -> Option<Stream> {
        self.files.iter().find(|(known, _)| *known == file).map(|(_, stream)| *stream)
    }
}

impl Thread {
    pub fn stream_written_by(&self, call: &Call) -> Option<Stream> {
        let Handler::ChangeFile { fd, .. } = call.row.handler() else { return None };
        match self.descriptors.class(call.argument(fd) as u32) {
            Class::Output(stream) => Some(stream),
            _ => None,
        }
    }
}

impl Recorder {
    pub fn try_lock_output(&mut self, thread: &Thread, call: &Call) -> bool {
        let Some(stream) = call.output else { return true };
        let lock = self.slots.arena.output_lock(stream);
        let last_group = lock.last_group();
        let locked = lock.try_lock(last_group, &thread.slot);
        // That group's last write must come before this one in the trace.
        if let Some(group) = self.groups.iter().find(|group| locked && group.index() == last_group)
        {
            self.journal.drain(group);
        }
        locked
    }

    pub fn unlock_output(&self, thread: &Thread) {
        STREAMS
            .iter()
            .for_each(|(_, stream)| self.slots.arena.output_lock(*stream).unlock(&thread.slot));
    }

    pub fn log_output(
        &mut self,
        thread: &Thread,
        call: &Call,
        change: FileChange,
        result: i64,
    ) -> Result<()> {
        let Some(stream) = call.output else { return Ok(()) };
        if let FileChange::Copy { source, source_offset, .. } = change {
            let fd = call.argument(source) as u32;
            let end = files::offset_after_copy(
                thread.task,
                fd,
                source_offset.map(|at| call.argument(at)),
            )?;
            let file = files::reopen(thread.task, fd)?;
            files::read_pieces(&file, end.saturating_sub(result as u64)..end, |_, bytes| {
                self.journal.log(thread, &Event::OutputCopy { stream, bytes: Bytes(bytes) });
            })?;
            return Ok(());
        }
        for span in call.sent(thread.task, result) {
            let mut bytes = vec![0; span.length as usize];
            let length = thread.task.read_some(span.start, &mut bytes)?;
            let digest = digest_bytes(&bytes[..length]);
            self.journal.log(
                thread,
                &Event::Output { stream, address: span.start, length: length as u64, digest },
            );
        }
        Ok(())
    }
}
