//! Keeps all who map a changing object in one group, and logs changes made through descriptors.

use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    __NR_pwritev2, __NR_splice, FALLOC_FL_KEEP_SIZE, O_APPEND, O_NONBLOCK, POLLIN, RWF_APPEND,
    SPLICE_F_NONBLOCK,
};
use rrpage::record::Class;
use syscalls::Sysno;
use trace_format::syscalls::{FileChange, Handler, Wait};
use trace_format::{Bytes, Event};
use zerocopy::IntoBytes;

use super::files::{self, FileId};
use super::objects::Object;
use super::remote::owner_of_memory_file;
use crate::record::model::{State, Thread};
use crate::record::recorder::Recorder;
use crate::record::syscall::{Call, Verdict};

/// Finding out whether a file is still mapped is slow, so a stream of writes asks only so often.
const WRITES_PER_CHECK: u32 = 64;

const RWF_NOAPPEND: u32 = 0x20;

/// A mapped file that a call changes.
pub struct Target {
    object: Rc<Object>,
    link: PathBuf,
    /// Where it had data, before a call that may make holes.
    data: Vec<Range<u64>>,
}

impl Thread {
    /// Whether the call is a `splice` that would block on an empty pipe.
    fn would_await_pipe(&self, call: &Call) -> Result<bool> {
        let [source, .., flags] = call.args;
        if call.number != __NR_splice || flags as u32 & SPLICE_F_NONBLOCK != 0 {
            return Ok(false);
        }
        let entry = self.slot.spare.address();
        self.task.write(entry, [source as u32, POLLIN].as_bytes())?;
        Ok(self.task.inject(Sysno::poll, &[entry.0, 1, 0]).is_ok_and(|ready| ready == 0)
            && files::position_and_flags(self.task, source as u32)
                .is_ok_and(|(_, flags)| flags & O_NONBLOCK == 0))
    }

    fn may_use(&self, object: &Rc<Object>) -> bool {
        let changes = |call: &Call| {
            call.target.as_ref().is_some_and(|target| Rc::ptr_eq(&target.object, object))
        };
        self.space.may_map(object) || matches!(&self.state, State::InCall(call) if changes(call))
    }
}

impl Recorder {
    /// Whether any thread has the object mapped.
    pub fn is_in_use(&mut self, thread: &Thread, object: &Rc<Object>) -> bool {
        let in_use = still_uses(thread, object)
            || self.threads.values().any(|other| still_uses(other, object));
        // Whoever has unmapped it must get past that point in the trace before it changes.
        self.drain_all();
        in_use
    }

    /// Merges the thread's group into another that uses the object, and says whether there was one.
    /// The thread then needs that group's baton, and there may be more.
    pub fn join_mappers(&mut self, thread: &mut Thread, object: &Rc<Object>) -> bool {
        let mut strangers =
            self.threads.values().filter(|other| !Rc::ptr_eq(&other.group, &thread.group));
        let group =
            strangers.find(|other| still_uses(other, object)).map(|other| other.group.clone());
        self.drain_all();
        group.map(|group| self.merge_into(thread, &group)).is_some()
    }

    pub fn judge_file_change(
        &mut self,
        thread: &mut Thread,
        call: &mut Call,
        fd: u8,
        change: FileChange,
    ) -> Result<Verdict> {
        let (task, fd) = (thread.task, call.argument(fd) as u32);
        if thread.descriptors.class(fd) == Class::Plain {
            return Ok(Verdict::Run);
        }
        let link = files::link(task, fd);
        let Ok(status) = fs::metadata(&link) else { return Ok(Verdict::Run) };
        if let Some(tid) = (status.len() == 0).then(|| owner_of_memory_file(&link)).flatten() {
            return Ok(self.judge_remote_write(thread, call, tid));
        }
        let file = FileId::of(&status);
        let verdict = self.aim(thread, call, file, link);
        if !matches!(verdict, Verdict::Run) {
            return Ok(verdict);
        }

        if call.target.is_some() && thread.would_await_pipe(call)? {
            return Ok(Verdict::Later);
        }
        if let (Some(target), FileChange::Range { .. } | FileChange::Whole) =
            (&mut call.target, change)
        {
            target.data = files::data_within(&File::open(&target.link)?, 0..status.len());
        }

        let class = match (thread.descriptors.class(fd), self.streams.stream_of(file)) {
            (Class::Output(stream), _) | (_, Some(stream)) => Class::Output(stream),
            _ if call.target.is_some() => Class::Unknown,
            _ => Class::Plain,
        };
        thread.descriptors.set(fd, class);
        if let FileChange::Copy { source, .. } = change
            && matches!(class, Class::Output(_))
            && fs::metadata(files::link(task, call.argument(source) as u32))
                .is_ok_and(|source| !source.is_file())
        {
            // What comes from a pipe cannot be read again. Callers fall back to `read` and `write`.
            return Ok(Verdict::fail(EINVAL));
        }
        if let (
            Class::Output(stream),
            FileChange::Write | FileChange::WriteAt(_) | FileChange::Copy { .. },
        ) = (class, change)
        {
            call.output = Some(stream);
            if !call.holds_output_lock && !self.try_lock_output(thread, call) {
                return Ok(Verdict::AwaitOutputLock);
            }
        }
        Ok(Verdict::Run)
    }

    pub fn judge_resize(
        &mut self,
        thread: &mut Thread,
        call: &mut Call,
        directory: Option<u8>,
        path: u8,
    ) -> Result<Verdict> {
        let link = call.link_to(thread.task, directory, path)?;
        Ok(match fs::metadata(&link) {
            Ok(status) => self.aim(thread, call, FileId::of(&status), link),
            Err(_) => Verdict::Run,
        })
    }

    /// Makes the file the call's target if it is mapped.
    fn aim(
        &mut self,
        thread: &mut Thread,
        call: &mut Call,
        file: FileId,
        link: PathBuf,
    ) -> Verdict {
        call.target = None;
        let Some(object) = self.objects.file(file) else { return Verdict::Run };
        let writes = object.writes.replace(object.writes.get().wrapping_add(1));
        if writes.is_multiple_of(WRITES_PER_CHECK) && !self.is_in_use(thread, &object) {
            self.journal.wait_for_copies();
            self.objects.forget_file(file);
            return Verdict::Run;
        }
        object.make_mutable(&mut self.journal);
        if self.join_mappers(thread, &object) {
            return Verdict::AwaitBaton;
        }
        // Memory changes while the call runs, so nobody else may.
        call.wait = Wait::Never;
        call.target = Some(Target { object, link, data: Vec::new() });
        Verdict::Run
    }

    /// `change` is `None` for a call that sets only the size.
    pub fn log_file_change(
        &mut self,
        thread: &Thread,
        call: &Call,
        change: Option<FileChange>,
        result: i64,
    ) -> Result<()> {
        let Some(Target { object, link, data }) = &call.target else { return Ok(()) };
        let file = File::open(link)?;
        let status = file.metadata()?;
        let (id, size) = (object.id, status.len());
        if size != object.size() {
            self.journal.log(thread, &Event::ObjectResize { id, size });
        }
        object.restamp(&status);

        let (Some(change), Handler::ChangeFile { fd, .. }) = (change, call.row.handler()) else {
            return Ok(());
        };
        let (task, fd, length) = (thread.task, call.argument(fd) as u32, result as u64);
        let ending_at = |end: u64| end.saturating_sub(length)..end;
        let range = match change {
            FileChange::Write | FileChange::WriteAt(_) => {
                let (position, flags) = files::position_and_flags(task, fd)?;
                let own_flags = if call.number == __NR_pwritev2 { call.args[5] as u32 } else { 0 };
                match change {
                    FileChange::WriteAt(offset) if call.argument(offset) != u64::MAX => {
                        let appends = own_flags & RWF_APPEND != 0
                            || (flags & O_APPEND != 0 && own_flags & RWF_NOAPPEND == 0);
                        ending_at(if appends { size } else { call.argument(offset) + length })
                    }
                    _ => ending_at(position),
                }
            }
            FileChange::Copy { target_offset, .. } => ending_at(files::offset_after_copy(
                task,
                fd,
                target_offset.map(|at| call.argument(at)),
            )?),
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
        };
        let parts = match change {
            // What was a hole, and still is, has not changed.
            FileChange::Range { .. } | FileChange::Whole => {
                let before =
                    data.iter().map(|part| part.start.max(range.start)..part.end.min(range.end));
                before.chain(files::data_within(&file, range.clone())).collect()
            }
            _ => vec![range],
        };
        for part in parts {
            files::read_pieces(&file, part, |offset, bytes| {
                self.journal.log(thread, &Event::ObjectWrite { id, offset, bytes: Bytes(bytes) });
            })?;
        }
        Ok(())
    }
}

fn still_uses(thread: &Thread, object: &Rc<Object>) -> bool {
    thread.may_use(object) && {
        thread.space.prune_views(thread.task);
        thread.may_use(object)
    }
}
