//! Follows the descriptors that lead to the recorder's stdout and stderr.

use std::fs;

use anyhow::Result;
use rrpage::record::Class;
use trace_format::syscalls::Handler;

use super::Call;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;

const CLOSE_RANGE_UNSHARE: u64 = 2;
const CLOSE_RANGE_CLOEXEC: u64 = 4;

impl Recorder {
    pub fn follow_descriptors(
        &mut self,
        thread: &mut Thread,
        call: &Call,
        result: i64,
    ) -> Result<()> {
        let [first, second, flags, ..] = call.args;
        match call.row.handler() {
            Handler::Close => thread.descriptors.doubt(first as u32),
            Handler::Duplicate | Handler::DuplicateOnto if result >= 0 => {
                let class = match thread.descriptors.class(first as u32) {
                    Class::Plain => Class::Unknown,
                    class => class,
                };
                thread.descriptors.set(result as u32, class);
            }
            Handler::CloseRange if result == 0 => {
                if flags & CLOSE_RANGE_UNSHARE != 0 {
                    self.unshare_descriptors(thread)?;
                }
                let closed = |fd: &u32| {
                    flags & CLOSE_RANGE_CLOEXEC == 0 && (first as u32..=second as u32).contains(fd)
                };
                for fd in thread.descriptors.known().map(|(fd, _)| fd).filter(closed) {
                    thread.descriptors.set(fd, Class::Unknown);
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn unshare_descriptors(&self, thread: &mut Thread) -> Result<()> {
        thread.descriptors = self.slots.descriptors(thread.descriptors.known())?;
        thread.publish_links();
        Ok(())
    }

    /// `exec` unshares the table, and closes some of it.
    pub fn follow_descriptors_across_exec(&self, thread: &mut Thread) -> Result<()> {
        let is_open =
            |fd| fs::symlink_metadata(thread.task.proc_path(format_args!("fd/{fd}"))).is_ok();
        let kept =
            thread.descriptors.known().filter(|(fd, class)| *class != Class::Plain && is_open(*fd));
        thread.descriptors = self.slots.descriptors(kept)?;
        Ok(())
    }
}
