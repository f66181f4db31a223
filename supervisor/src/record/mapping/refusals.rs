//! Address-space calls that must not reach the kernel.

use anyhow::Result;
use linux_raw_sys::errno::{EFAULT, EINVAL, ENODEV, ENOMEM};
use linux_raw_sys::general::MAP_ANONYMOUS;
use rrpage::layout::RESERVED;
use syscalls::Sysno;
use trace_format::syscalls::Handler;
use trace_format::{Addr, Event, Span};

use super::files;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::record::syscall::{Call, Verdict};

impl Recorder {
    /// To the program, the recorder's memory is a hole that nothing can be mapped in.
    pub fn judge_reserved(&mut self, thread: &Thread, call: &Call) -> Result<Verdict> {
        let range = Span::pages(Addr(call.args[0]), call.args[1]);
        Ok(match call.row.handler() {
            _ if range.start != range.start.page_down() => Verdict::fail(EINVAL),
            Handler::Munmap => {
                let above = Span::between(RESERVED.end(), range.end());
                let below = Span::between(range.start, RESERVED.start);
                for piece in [above, below].into_iter().filter(|piece| piece.length != 0) {
                    if thread.task.inject(Sysno::munmap, &[piece.start.0, piece.length]).is_err() {
                        return Ok(Verdict::fail(EINVAL));
                    }
                    self.journal.log(thread, &Event::Unmap(piece));
                    thread.space.remove_views(piece);
                }
                Verdict::Return(0)
            }
            Handler::Mremap => Verdict::fail(EFAULT),
            Handler::Mmap => {
                self.warn_of_refusal(call, "the recorder's own memory lies at that address");
                Verdict::fail(ENOMEM)
            }
            _ => Verdict::fail(ENOMEM),
        })
    }

    /// Mapping a TCP socket only spares a copy, and programs fall back to reading it.
    pub fn judge_mmap(&mut self, thread: &Thread, call: &Call) -> Verdict {
        let is_tcp = || {
            let (link, mut name) = (files::link(thread.task, call.args[4] as u32), [0; 32]);
            rustix::fs::getxattr(link, "system.sockprotoname", &mut name[..]).is_ok()
                && name.starts_with(b"TCP")
        };
        if call.args[3] as u32 & MAP_ANONYMOUS != 0 || !is_tcp() {
            return Verdict::Run;
        }
        self.warn_of_refusal(call, "a mapped TCP socket would receive data unrecorded");
        Verdict::fail(ENODEV)
    }
}
