//! The calls of `io_uring` and of native AIO. [`crate::record::rings`] does the work.
//!
//! A request that writes to a mapped file or to one of the recorder's streams is treated as its syscall
//! would be. The thread submits it ahead of its call, and keeps the baton and the stream's lock until
//! the kernel has finished it. Only then does the call go on to wait for whatever else it waits for.

use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fs, io};

use linux_raw_sys::general::{__NR_io_uring_enter, __NR_io_uring_register, __NR_io_uring_setup};
use rrpage::record::Class;
use trace_format::Stream;

use super::mapped_file::MappedFile;
use super::remote_write::memory_file;
use crate::record::call::Call;
use crate::record::completions::Completions;
use crate::record::failure::{Failure, Result};
use crate::record::files::{self, FileId};
use crate::record::journal::Journal;
use crate::record::memory::AddressSpaces;
use crate::record::model::{Thread, Turn};
use crate::record::options::Interface;
use crate::record::outputs::Outputs;
use crate::record::pending::Pending;
use crate::record::rings::{FileWrite, Payload, Target};
use crate::record::syscalls::family::{Family, Verdict};

/// A write to a stream may wait for its reader. If it does, it is logged when it completes.
const PATIENCE_WITH_OUTPUT: Duration = Duration::from_millis(20);
/// A write to a file takes longer only if it is linked to something that waits for the program.
const PATIENCE_WITH_FILE: Duration = Duration::from_secs(5);
const LOOK_INTERVAL: Duration = Duration::from_micros(50);

/// The interface that a call belongs to, if it is one of these.
pub fn interface_of(call: &Call) -> Option<Interface> {
    if [__NR_io_uring_setup, __NR_io_uring_enter, __NR_io_uring_register].contains(&call.number) {
        return Some(Interface::IoUring);
    }
    call.row.handler().concerns_ring().then_some(Interface::Aio)
}

pub struct UseRing {
    completions: Rc<Completions>,
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    outputs: Rc<Outputs>,
    awaited: Option<Awaited>,
}

/// The requests that have been submitted early.
struct Awaited {
    since: Instant,
    tags: Vec<u64>,
    files: Vec<MappedWrite>,
}

struct MappedWrite {
    tag: u64,
    file: MappedFile,
    write: FileWrite,
    /// The file's size and position beforehand.
    size: u64,
    position: u64,
}

impl Family for UseRing {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let thread = &turn.thread();
        if self.awaited.is_none() {
            self.enter(turn, call)?;
            let awaited = match self.examine_writes(thread, call)? {
                Continue(awaited) => awaited,
                Break(verdict) => return Ok(verdict),
            };
            self.completions.witness(turn, &mut |rings, stopped, witness| {
                rings.release(stopped, Some(witness))?;
                if awaited.tags.is_empty() {
                    Ok(())
                } else {
                    rings.submit_early(stopped, call, witness)
                }
            })?;
            self.awaited = Some(awaited).filter(|it| !it.tags.is_empty());
        }
        if let Some(Awaited { since, tags, files }) = &self.awaited {
            let (rings, waited) = (self.completions.rings(), since.elapsed());
            let of_files: Vec<_> = files.iter().map(|it| it.tag).collect();
            if !rings.are_idle(
                turn,
                call,
                if waited < PATIENCE_WITH_OUTPUT { tags } else { &of_files },
            )? {
                if waited >= PATIENCE_WITH_FILE {
                    return Err(Failure::must_end(
                        "its asynchronous write to a mapped file does not finish",
                    ));
                }
                return Ok(Verdict::Hold(Pending::until_time(Instant::now() + LOOK_INTERVAL)));
            }
            files.iter().try_for_each(|it| it.log(thread))?;
            self.completions.witness(turn, &mut |rings, stopped, witness| {
                rings.publish(stopped, false, witness)
            })?;
            self.outputs.unlock(thread);
            self.awaited = None;
            self.enter(turn, call)?;
        }
        Ok(self.journal.take_pending(thread).map_or(Verdict::Run, Verdict::Hold))
    }

    fn amend(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<i64> {
        Ok(leave(&self.completions, turn, call, result)?)
    }
}

/// Gives the result for the program, which the undo log then has too.
pub fn leave(
    completions: &Completions,
    turn: &mut Turn,
    call: &Call,
    result: i64,
) -> io::Result<i64> {
    let thread = turn.thread();
    completions.witness(turn, &mut |rings, stopped, witness| {
        rings
            .leave(stopped, call, result, Some(witness))
            .inspect(|it| thread.undo.amend_result(*it))
    })
}

impl UseRing {
    pub fn new(
        completions: Rc<Completions>,
        journal: Rc<Journal>,
        spaces: Rc<AddressSpaces>,
        outputs: Rc<Outputs>,
    ) -> Self {
        Self { completions, journal, spaces, outputs, awaited: None }
    }

    fn enter(&self, turn: &mut Turn, call: &mut Call) -> io::Result<()> {
        self.completions
            .witness(turn, &mut |rings, stopped, witness| rings.enter(stopped, call, Some(witness)))
    }

    /// Finds the staged writes that the thread has to wait for, and takes their locks.
    fn examine_writes(
        &self,
        thread: &Rc<Thread>,
        call: &Call,
    ) -> Result<ControlFlow<Verdict, Awaited>> {
        let (rings, task) = (self.completions.rings(), thread.task());
        let (mut tags, mut files, mut streams) = (Vec::new(), Vec::new(), Vec::new());
        for (tag, write) in rings.staged_writes(task) {
            let (link, mut stream) = match &write.target {
                Target::File(known) => (known.link.clone(), known.stream),
                Target::Descriptor(fd) => match thread.descriptors().class(*fd) {
                    Class::Plain => continue,
                    Class::Unknown => (files::link(task, *fd), None),
                    Class::Output(stream) => (files::link(task, *fd), Some(stream)),
                },
            };
            let (mut file, mut size) =
                (MappedFile::new(self.journal.clone(), self.spaces.clone()), 0);
            if let Ok(status) = fs::metadata(&link) {
                size = status.len();
                if size == 0 && memory_file(&link).is_some() {
                    return Err(Failure::must_end(
                        "it writes to a process's memory through a ring",
                    ));
                }
                let verdict = file.aim(thread, &mut call.clone(), &status, link)?;
                if !matches!(verdict, Verdict::Run) {
                    self.outputs.unlock(thread);
                    return Ok(Break(verdict));
                }
                stream = stream.or(self.outputs.stream_of(FileId::of(&status)));
                if let Target::Descriptor(fd) = write.target {
                    let other = if file.is_aimed() { Class::Unknown } else { Class::Plain };
                    thread.descriptors().set(fd, stream.map_or(other, Class::Output));
                }
            }
            let stream = stream.filter(|_| write.payload != Payload::Nothing);
            if stream.is_some() && write.payload == Payload::Unseen
                || file.is_aimed() && !write.is_heard
            {
                let why =
                    "nothing would show what its request writes to its output or to a mapped file";
                return Err(Failure::must_end(why));
            }
            tags.extend((stream.is_some() || file.is_aimed()).then_some(tag));
            streams.extend(stream.inspect(|stream| rings.note_stream(task, tag, *stream)));
            if file.is_aimed() {
                let position = position_of(thread, &write).unwrap_or(0);
                files.push(MappedWrite { tag, file, write, size, position });
            }
        }
        Ok(match streams.into_iter().find(|stream| !self.outputs.try_lock(thread, *stream)) {
            Some(stream) => Break(self.await_lock(thread, stream)),
            None => Continue(Awaited { since: Instant::now(), tags, files }),
        })
    }

    fn await_lock(&self, thread: &Rc<Thread>, stream: Stream) -> Verdict {
        self.outputs.unlock(thread);
        let (outputs, thread) = (self.outputs.clone(), thread.clone());
        Verdict::Await(Pending::until(move || outputs.try_lock(&thread, stream)))
    }
}

impl MappedWrite {
    /// Logs all of the file that the request may have changed, whatever its result.
    fn log(&self, thread: &Thread) -> io::Result<()> {
        let Some((file, size)) = self.file.log_size(thread)? else { return Ok(()) };
        let asked = match self.write.offset {
            Some(offset) => offset..offset.saturating_add(self.write.length),
            None => self.position..position_of(thread, &self.write).unwrap_or(size),
        };
        let appended = files::data_within(&file, self.size..size);
        let mut parts =
            appended.into_iter().chain(Some(asked.start..asked.end.min(self.size).min(size)));
        parts.try_for_each(|part| self.file.log_contents(thread, file.try_clone()?, part))
    }
}

fn position_of(thread: &Thread, write: &FileWrite) -> Option<u64> {
    let (Target::Descriptor(fd), None) = (&write.target, write.offset) else { return None };
    crate::faults::uncounted(|| Some(thread.task().proc().fd_info(*fd).ok()?.position))
}
