//! Calls that change a file. That matters if the file is mapped, is the recorder's stdout or stderr,
//! or is a process's memory.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::rc::Rc;

use linux_raw_sys::general::{
    __NR_pwritev2, __NR_splice, FALLOC_FL_KEEP_SIZE, O_APPEND, O_NONBLOCK, POLLIN, RWF_APPEND,
    SPLICE_F_NONBLOCK,
};
use rrpage::record::Class;
use trace_format::syscalls::FileChange;
use trace_format::{Addr, Span, Stream};

use super::mapped_file::MappedFile;
use super::output_copy::{Ends, OutputCopy, is_ready};
use super::remote_write::RemoteWrite;
use crate::procfs::{FdInfo, ProcDir};
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::files::{self, FileId};
use crate::record::model::{Halted, Thread, Turn};
use crate::record::outputs::Outputs;
use crate::record::pending::Pending;
use crate::record::syscalls::family::{Family, Verdict};
use crate::tracee::Task;

const RWF_NOAPPEND: u32 = 0x20;

/// A change through a descriptor.
pub struct ChangeFile {
    fd: u8,
    change: FileChange,
    mapped: MappedFile,
    remote: RemoteWrite,
    copy: OutputCopy,
    outputs: Rc<Outputs>,
    /// The recorder's stream that it writes to. Another thread may close the descriptor meanwhile.
    stream: Option<Stream>,
    /// Where a mapped file had data, before a call that may make holes.
    data: Vec<Range<u64>>,
}

impl Family for ChangeFile {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, fd) = (&turn.thread(), call.argument(self.fd) as u32);
        let (descriptors, link) = (thread.descriptors(), files::link(thread.task(), fd));
        if descriptors.class(fd) == Class::Plain {
            return Ok(Verdict::Run);
        }
        let Ok(status) = fs::metadata(&link) else { return Ok(Verdict::Run) };
        if status.len() == 0
            && let Some(verdict) = self.remote.aim_at_file(thread, call, &link)?
        {
            return Ok(verdict);
        }
        let file = FileId::of(&status);
        let verdict = self.mapped.aim(thread, call, &status, link.clone())?;
        if !matches!(verdict, Verdict::Run) {
            return Ok(verdict);
        }
        if self.mapped.is_aimed() && would_await_pipe(turn, call)? {
            return Ok(Verdict::Later);
        }
        if self.mapped.is_aimed()
            && matches!(self.change, FileChange::Range { .. } | FileChange::Whole)
        {
            let range = self.changed_range(thread.task(), call, 0, status.len())?;
            self.data = files::data_within(&File::open(&link)?, range);
        }

        let class = match (descriptors.class(fd), self.outputs.stream_of(file)) {
            (Class::Output(stream), _) | (_, Some(stream)) => Class::Output(stream),
            _ if self.mapped.is_aimed() => Class::Unknown,
            _ => Class::Plain,
        };
        descriptors.set(fd, class);
        let Class::Output(stream) = class else { return Ok(Verdict::Run) };
        Ok(match (self.lock_output(thread, stream), self.ends(call)) {
            (Verdict::Run, Some(ends)) => self.copy.before(turn, call, ends, stream)?,
            (verdict, _) => verdict,
        })
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let Ok(length) = u64::try_from(result) else { return Ok(()) };
        let (thread, task) = (&turn.thread(), turn.task());
        self.log_output(thread, call, length, Outputs::log_sent)?;
        if self.remote.has_target() {
            let start = self
                .given_offset(call)
                .map_or_else(|| self.fd_info(task, call).map(|it| it.position - length), Ok)?;
            self.remote.log(Span { start: Addr(start), length })?;
        }
        Ok(self.log_mapped_change(thread, call, length)?)
    }

    fn after_death(&mut self, halted: &Halted, call: &Call, length: u64) -> Result<()> {
        self.log_mapped_change(&halted.thread(), call, length)?;
        Ok(self.log_output(&halted.thread(), call, length, Outputs::log_last_sent)?)
    }
}

impl ChangeFile {
    pub fn new(
        fd: u8,
        change: FileChange,
        mapped: MappedFile,
        remote: RemoteWrite,
        copy: OutputCopy,
        outputs: Rc<Outputs>,
    ) -> Self {
        Self { fd, change, mapped, remote, copy, outputs, stream: None, data: Vec::new() }
    }

    /// For a call that copies from another descriptor.
    fn ends(&self, call: &Call) -> Option<Ends> {
        let FileChange::Copy { source, source_offset, .. } = self.change else { return None };
        let [source, target] = [source, self.fd].map(|at| call.argument(at) as u32);
        Some(Ends { source, offset: source_offset.map(|at| call.argument(at)), target })
    }

    fn lock_output(&mut self, thread: &Rc<Thread>, stream: Stream) -> Verdict {
        if matches!(self.change, FileChange::Range { .. } | FileChange::Size | FileChange::Whole) {
            return Verdict::Run;
        }
        self.stream = Some(stream);
        if self.outputs.try_lock(thread, stream) {
            return Verdict::Run;
        }
        let (outputs, thread) = (self.outputs.clone(), thread.clone());
        Verdict::Await(Pending::until(move || outputs.try_lock(&thread, stream)))
    }

    fn log_output(
        &self,
        thread: &Thread,
        call: &Call,
        length: u64,
        log_sent: fn(&Outputs, &Thread, Stream, Span) -> io::Result<()>,
    ) -> io::Result<()> {
        // The fast path may have begun the call. The lock is let go as soon as the output is logged.
        let by_class = match thread.descriptors().class(call.argument(self.fd) as u32) {
            Class::Output(stream) => Some(stream),
            Class::Plain | Class::Unknown => None,
        };
        let Some(stream) =
            self.stream.or(by_class).filter(|it| self.outputs.holds_lock(thread, *it))
        else {
            return Ok(());
        };
        if let Some(ends) = self.ends(call) {
            return self.copy.log(thread, ends, stream, length);
        }
        call.sent(thread.task(), length as i64)?
            .into_iter()
            .try_for_each(|span| log_sent(&self.outputs, thread, stream, span))
    }

    fn log_mapped_change(&self, thread: &Thread, call: &Call, length: u64) -> io::Result<()> {
        let Some((file, size)) = self.mapped.log_size(thread)? else { return Ok(()) };
        let range = self.changed_range(thread.task(), call, length, size)?;
        let parts = if matches!(self.change, FileChange::Range { .. } | FileChange::Whole) {
            // What was a hole, and still is, has not changed.
            let before =
                self.data.iter().map(|it| it.start.max(range.start)..it.end.min(range.end));
            before.chain(files::data_within(&file, range.clone())).collect()
        } else {
            vec![range]
        };
        parts
            .into_iter()
            .try_for_each(|part| self.mapped.log_contents(thread, file.try_clone()?, part))
    }

    /// The part of the file that a call which returned `length` has changed. The file now has `size`.
    fn changed_range(
        &self,
        task: Task,
        call: &Call,
        length: u64,
        size: u64,
    ) -> io::Result<Range<u64>> {
        let ending_at = |end: u64| end.saturating_sub(length)..end;
        Ok(match self.change {
            FileChange::Write | FileChange::WriteAt(_) => {
                let FdInfo { position, flags } = self.fd_info(task, call)?;
                let own_flags = if call.number == __NR_pwritev2 { call.args[5] as u32 } else { 0 };
                let appends = own_flags & RWF_APPEND != 0
                    || (flags & O_APPEND != 0 && own_flags & RWF_NOAPPEND == 0);
                ending_at(
                    self.given_offset(call)
                        .map_or(position, |at| if appends { size } else { at + length }),
                )
            }
            FileChange::Copy { target_offset, .. } => {
                let (fd, pointer) =
                    (call.argument(self.fd) as u32, target_offset.map(|at| call.argument(at)));
                ending_at(files::offset_after_copy(task, fd, pointer)?)
            }
            // Only allocating changes no byte. The other modes may move all that follows.
            FileChange::Range { .. } if call.args[1] as u32 & !FALLOC_FL_KEEP_SIZE == 0 => 0..0,
            FileChange::Range { offset, length }
                if call.args[1] as u32 & FALLOC_FL_KEEP_SIZE != 0 =>
            {
                call.argument(offset)..call.argument(offset).saturating_add(call.argument(length))
            }
            FileChange::Range { offset, .. } => call.argument(offset)..size,
            FileChange::Size => 0..0,
            FileChange::Whole => 0..size,
        })
    }

    /// The offset that the call names in place of the descriptor's own.
    fn given_offset(&self, call: &Call) -> Option<u64> {
        let FileChange::WriteAt(offset) = self.change else { return None };
        Some(call.argument(offset)).filter(|offset| *offset != u64::MAX)
    }

    fn fd_info(&self, task: Task, call: &Call) -> io::Result<FdInfo> {
        ProcDir::from(task).fd_info(call.argument(self.fd) as u32)
    }
}

/// Whether the call is a `splice` that would block on an empty pipe.
fn would_await_pipe(turn: &mut Turn, call: &Call) -> io::Result<bool> {
    let [source, .., flags] = call.args;
    if call.number != __NR_splice || flags as u32 & SPLICE_F_NONBLOCK != 0 {
        return Ok(false);
    }
    Ok(!is_ready(turn, source as u32, POLLIN)?
        && refusable(ProcDir::from(turn.task()).fd_info(source as u32))?
            .is_ok_and(|it| it.flags & O_NONBLOCK == 0))
}

/// A change of size through a path.
pub struct ResizeFile {
    pub directory: Option<u8>,
    pub path: u8,
    pub mapped: MappedFile,
}

impl Family for ResizeFile {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let link = call.link_to(turn.task(), self.directory, self.path)?;
        let Ok(status) = fs::metadata(&link) else { return Ok(Verdict::Run) };
        Ok(self.mapped.aim(&turn.thread(), call, &status, link)?)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        u64::try_from(result).map_or(Ok(()), |result| self.after_death(turn, call, result))
    }

    fn after_death(&mut self, halted: &Halted, _: &Call, _: u64) -> Result<()> {
        self.mapped.log_size(&halted.thread())?;
        Ok(())
    }
}
