//! Writes to a process's memory by `process_vm_writev` and `/proc/PID/mem`. The writer first joins
//! that process's group, so that the write has a place in its schedule.

use std::fs;
use std::path::Path;
use std::rc::Rc;

use anyhow::Result;
use linux_raw_sys::general::PROC_SUPER_MAGIC;
use trace_format::syscalls::{FileChange, Handler, Wait};
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, Span};
use zerocopy::IntoBytes;

use super::files;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::record::syscall::{Call, Verdict};
use crate::tracee::Task;

impl Recorder {
    /// The recorded thread that `caller` knows as `tid`, or one that has outlived that leader.
    pub fn find_task(&self, caller: &Thread, tid: i32) -> Option<Task> {
        let mut all = self.threads.values().map(Box::as_ref).chain([caller]);
        let namespace = |task: Task| fs::read_link(task.proc_path("ns/pid")).ok();
        let theirs = namespace(caller.task);
        let found = if theirs == fs::read_link("/proc/self/ns/pid").ok() {
            let heir = all.clone().find(|thread| thread.process.pid == tid);
            all.find(|thread| thread.task.0 == tid).or(heir)
        } else {
            all.find(|thread| {
                thread.task.tid_in_own_namespace().is_ok_and(|own| own == tid as u32)
                    && namespace(thread.task) == theirs
            })
        };
        found.map(|thread| thread.task)
    }

    /// For a call that writes to the memory of `tid`.
    pub fn judge_remote_write(
        &mut self,
        thread: &mut Thread,
        call: &mut Call,
        tid: i32,
    ) -> Verdict {
        call.remote = self.find_task(thread, tid);
        call.wait = Wait::Never;
        let group = call.remote.and_then(|task| Some(self.threads.get(&task)?.group.clone()));
        match group.filter(|group| !Rc::ptr_eq(group, &thread.group)) {
            Some(group) => {
                self.merge_into(thread, &group);
                Verdict::AwaitBaton
            }
            None => Verdict::Run,
        }
    }

    pub fn log_remote_write(&mut self, thread: &Thread, call: &Call, length: u64) -> Result<()> {
        let target = call.remote.and_then(|task| {
            self.threads.get(&task).map(Box::as_ref).or((task == thread.task).then_some(thread))
        });
        let Some(target) = target else { return Ok(()) };
        for span in written_spans(thread.task, call, length)? {
            let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
            for offset in (0..span.length).step_by(MAX_PAYLOAD) {
                let (address, wanted) =
                    (span.start + offset, (span.length - offset).min(MAX_PAYLOAD as u64));
                let found = target.space.memory.peek(address, &mut buffer[..wanted as usize]);
                self.journal.log(target, &Event::Poke { address, bytes: Bytes(&buffer[..found]) });
            }
        }
        Ok(())
    }
}

fn written_spans(writer: Task, call: &Call, mut length: u64) -> Result<Vec<Span>> {
    if let Handler::ChangeFile { fd, change } = call.row.handler() {
        let start = match change {
            FileChange::WriteAt(offset) if call.argument(offset) != u64::MAX => {
                call.argument(offset)
            }
            _ => files::position_and_flags(writer, call.argument(fd) as u32)?.0 - length,
        };
        return Ok(vec![Span { start: Addr(start), length }]);
    }
    let [.., vectors, count, _] = call.args;
    let mut remote = vec![[0u64; 2]; count as usize];
    writer.read(Addr(vectors), remote.as_mut_bytes())?;
    let spans = remote.into_iter().map(|[start, room]| {
        let span = Span { start: Addr(start), length: room.min(length) };
        length -= span.length;
        span
    });
    Ok(spans.collect())
}

/// The thread whose `/proc/PID/mem` a descriptor's link leads to.
pub fn owner_of_memory_file(link: &Path) -> Option<i32> {
    let path = fs::read_link(link).ok().filter(|path| path.ends_with("mem"))?;
    let tid = path.parent()?.file_name()?.to_str()?.parse().ok()?;
    (rustix::fs::statfs(link).ok()?.f_type as u32 == PROC_SUPER_MAGIC).then_some(tid)
}
