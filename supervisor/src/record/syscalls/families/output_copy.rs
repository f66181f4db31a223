//! `sendfile`, `splice` and their kin, where they lead to the recorder's stdout or stderr.
//!
//! The bytes never pass through the program's memory, so the trace has to hold them. A file is read
//! again afterwards, and a pipe is looked into beforehand. Any other source gives its bytes only once,
//! so the thread is made to read and write them in the call's place.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::rc::Rc;

use linux_raw_sys::errno::EAGAIN;
use linux_raw_sys::general::{
    __NR_sendfile, __NR_splice, __NR_tee, HUGETLBFS_MAGIC, O_ACCMODE, O_APPEND, O_NONBLOCK,
    O_WRONLY, POLLIN, POLLOUT, RAMFS_MAGIC, SEEK_CUR, SPLICE_F_NONBLOCK, TMPFS_MAGIC,
};
use rustix::io::Errno;
use rustix::pipe::{PIPE_BUF, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe, tee};
use syscalls::Sysno;
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, Span, Stream};
use zerocopy::IntoBytes;

use crate::faults;
use crate::procfs::ProcDir;
use crate::record::call::Call;
use crate::record::failure::refusable;
use crate::record::files;
use crate::record::journal::Journal;
use crate::record::model::{Thread, Turn};
use crate::record::outputs::Outputs;
use crate::record::syscalls::family::Verdict;

/// The major number of `/dev/zero`, `/dev/urandom` and their kin.
const MEMORY_DEVICES: u32 = 1;

/// The descriptors and the source's offset pointer of one call.
#[derive(Clone, Copy)]
pub struct Ends {
    pub source: u32,
    pub offset: Option<u64>,
    pub target: u32,
}

pub struct OutputCopy {
    journal: Rc<Journal>,
    outputs: Rc<Outputs>,
    source: Source,
}

enum Source {
    /// The kernel is expected to refuse it.
    Unusable,
    File,
    /// The call can move no more than these bytes.
    Pipe(Vec<u8>),
}

impl OutputCopy {
    pub fn new(journal: Rc<Journal>, outputs: Rc<Outputs>) -> Self {
        Self { journal, outputs, source: Source::Unusable }
    }

    /// For a thread that holds the stream's lock.
    pub fn before(
        &mut self,
        turn: &mut Turn,
        call: &mut Call,
        ends: Ends,
        stream: Stream,
    ) -> io::Result<Verdict> {
        self.source = Source::Unusable;
        let (task, link) = (turn.task(), files::link(turn.task(), ends.source));
        let Ok(status) = fs::metadata(&link) else { return Ok(Verdict::Run) };
        if is_stored(&link, &status)? {
            self.source = Source::File;
            return Ok(Verdict::Run);
        }
        let flags_of = |fd| ProcDir::from(task).fd_info(fd).map(|it| it.flags);
        let (source_flags, target_flags) = (flags_of(ends.source)?, flags_of(ends.target)?);
        if source_flags & O_ACCMODE == O_WRONLY {
            return Ok(Verdict::Run);
        }
        let (count, flags) = count_and_flags(call);
        let not_ready = |descriptor_flags: u32| {
            if flags & SPLICE_F_NONBLOCK != 0 || descriptor_flags & O_NONBLOCK != 0 {
                Verdict::fail(EAGAIN)
            } else {
                Verdict::Later
            }
        };
        if status.file_type().is_fifo() {
            if call.number != __NR_splice && call.number != __NR_tee {
                return Ok(Verdict::Run);
            }
            let Some(bytes) = look_into_pipe(&link, call.args[count])? else {
                return Ok(not_ready(source_flags));
            };
            call.kernel_args[count] = bytes.len() as u64;
            self.source = Source::Pipe(bytes);
            return Ok(Verdict::Run);
        }
        let to_pipe = fs::metadata(files::link(task, ends.target))?.file_type().is_fifo();
        let is_seekable = status.is_file() || rustix::fs::major(status.rdev()) == MEMORY_DEVICES;
        let is_possible = if to_pipe {
            call.number == __NR_sendfile || call.number == __NR_splice
        } else {
            call.number == __NR_sendfile && is_seekable && target_flags & O_APPEND == 0
        };
        if !is_possible || (is_seekable && !can_be_spliced(&link)?) {
            return Ok(Verdict::Run);
        }
        let relayed = self.relay(turn, call, ends, stream)?;
        Ok(relayed.map_or_else(|| not_ready(source_flags | target_flags), Verdict::Return))
    }

    /// For a call that has moved `length` bytes.
    pub fn log(&self, thread: &Thread, ends: Ends, stream: Stream, length: u64) -> io::Result<()> {
        let event = match &self.source {
            _ if length == 0 => return Ok(()),
            Source::File => {
                let end = files::offset_after_copy(thread.task(), ends.source, ends.offset)?;
                let file = files::reopen(thread.task(), ends.source)?;
                return self.outputs.log_copied(
                    thread,
                    stream,
                    file,
                    end.saturating_sub(length)..end,
                );
            }
            Source::Pipe(bytes) => {
                Event::OutputCopy { stream, bytes: Bytes(&bytes[..length as usize]) }
            }
            Source::Unusable => {
                Event::Unrecorded("output came from a source that cannot be read again")
            }
        };
        self.journal.log(thread, &event);
        Ok(())
    }

    /// Moves pieces for as long as neither end would block. Returns the call's result, unless it
    /// would have to wait for the first.
    fn relay(
        &self,
        turn: &mut Turn,
        call: &Call,
        ends: Ends,
        stream: Stream,
    ) -> io::Result<Option<i64>> {
        let (thread, mut total) = (turn.thread(), 0);
        let wanted = call.args[count_and_flags(call).0].min(MAX_PAYLOAD as u64);
        let pointer = ends.offset.filter(|it| *it != 0).map(Addr);
        let mut outcome = Some(0);
        while total < wanted {
            if !(is_ready(turn, ends.source, POLLIN)? && is_ready(turn, ends.target, POLLOUT)?) {
                outcome = None;
                break;
            }
            let length = (wanted - total).min(PIPE_BUF as u64);
            let moved = match refusable(faults::as_one(|| move_piece(turn, ends, pointer, length)))?
            {
                Ok(moved @ 1..) => moved,
                ended => {
                    outcome = Some(ended.map_or_else(|it| -i64::from(it.raw_os_error()), |_| 0));
                    break;
                }
            };
            total += moved;
            thread.undo.note_result(call, total as i64);
            let piece = Span { length: moved, ..thread.slot.scratch() };
            self.outputs.log_last_sent(&thread, stream, piece)?;
        }
        if total == 0 {
            return Ok(outcome);
        }
        if let Some(start) = pointer {
            self.journal.log_memory(&thread, Span { start, length: 8 })?;
        }
        Ok(Some(total as i64))
    }
}

/// The position of the call's count, and its `SPLICE_F_*` flags.
fn count_and_flags(call: &Call) -> (usize, u32) {
    match Sysno::new(call.number as usize) {
        Some(Sysno::sendfile) => (3, 0),
        Some(Sysno::tee) => (2, call.args[3] as u32),
        _ => (4, call.args[5] as u32),
    }
}

/// Whether reading it again gives the same bytes. File systems such as `/proc` have no blocks.
fn is_stored(link: &Path, status: &Metadata) -> io::Result<bool> {
    if !status.is_file() {
        return Ok(status.file_type().is_block_device());
    }
    let system = rustix::fs::statfs(link)?;
    Ok(system.f_blocks != 0
        || [TMPFS_MAGIC, RAMFS_MAGIC, HUGETLBFS_MAGIC].contains(&(system.f_type as u32)))
}

fn open_without_waiting(link: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(O_NONBLOCK as i32).open(link)
}

/// Up to `count` of the bytes in a pipe, which stay there. `None` if a read would wait.
fn look_into_pipe(link: &Path, count: u64) -> io::Result<Option<Vec<u8>>> {
    let (source, (reader, writer)) = (open_without_waiting(link)?, pipe()?);
    // With a smaller pipe, the call only moves less at a time.
    let _ = fcntl_setpipe_size(&writer, fcntl_getpipe_size(&source)?);
    let count = count.min(MAX_PAYLOAD as u64) as usize;
    let mut bytes = match tee(&source, &writer, count, SpliceFlags::NONBLOCK) {
        Err(Errno::AGAIN) => return Ok(None),
        length => vec![0; length?],
    };
    File::from(reader).read_exact(&mut bytes)?;
    Ok(Some(bytes))
}

/// Many files in `/proc` can be read but not spliced, and the program is to be told so.
fn can_be_spliced(link: &Path) -> io::Result<bool> {
    let (Ok(source), (_reader, writer)) = (open_without_waiting(link), pipe()?) else {
        return Ok(true);
    };
    Ok(rustix::fs::sendfile(writer, source, None, 1) != Err(Errno::INVAL))
}

/// Whether a call on the descriptor would return at once. `event` is `POLLIN` or `POLLOUT`.
pub fn is_ready(turn: &mut Turn, fd: u32, event: u32) -> io::Result<bool> {
    let entry = turn.thread().slot.spare();
    turn.write(entry, [fd, event].as_bytes())?;
    Ok(refusable(turn.inject(Sysno::poll, &[entry.0, 1, 0]))? != Ok(0))
}

/// Reads up to `length` bytes into the thread's scratch space, and writes them out. `pointer` leads
/// to the offset to use in place of the source's own.
fn move_piece(turn: &mut Turn, ends: Ends, pointer: Option<Addr>, length: u64) -> io::Result<u64> {
    let (source, buffer) = (ends.source.into(), turn.thread().slot.scratch().start.0);
    let offset: Option<u64> = pointer.map(|it| turn.read_value(it)).transpose()?;
    let read = match offset {
        Some(offset) => turn.inject(Sysno::pread64, &[source, buffer, length, offset])?,
        None => turn.inject(Sysno::read, &[source, buffer, length])?,
    };
    let written = turn.inject(Sysno::write, &[ends.target.into(), buffer, read]);
    let moved = *written.as_ref().unwrap_or(&0);
    if let Some((pointer, offset)) = pointer.zip(offset) {
        turn.write(pointer, (offset + moved).as_bytes())?;
    } else if moved < read {
        let back = [source, moved.wrapping_sub(read), SEEK_CUR.into()];
        refusable(turn.inject(Sysno::lseek, &back))?.ok();
    }
    written
}
