//! Writes to a process's memory by `process_vm_writev` and `/proc/PID/mem`. The writer first joins
//! that process's group, so that the write has a place in its schedule.

use std::path::Path;
use std::rc::Rc;
use std::{fs, io};

use linux_raw_sys::general::PROC_SUPER_MAGIC;
use trace_format::syscalls::Wait;
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, Span};
use zerocopy::IntoBytes;

use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::journal::Journal;
use crate::record::model::{Thread, Threads, Turn};
use crate::record::syscalls::family::{Family, Verdict};

pub struct RemoteWrite {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    /// A recorded thread of the process that is written to.
    target: Option<Rc<Thread>>,
}

impl Family for RemoteWrite {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        Ok(self.aim(&turn.thread(), call, call.args[0] as i32)?)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let (true, Ok(mut length)) = (self.has_target(), u64::try_from(result)) else {
            return Ok(());
        };
        let [.., vectors, count, _] = call.args;
        let mut remote = vec![[0u64; 2]; count as usize];
        turn.read(Addr(vectors), remote.as_mut_bytes())?;
        for [start, room] in remote {
            let span = Span { start: Addr(start), length: room.min(length) };
            length -= span.length;
            self.log(span);
        }
        Ok(())
    }
}

impl RemoteWrite {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>) -> Self {
        Self { threads, journal, target: None }
    }

    /// For a call that writes to the memory of the thread that the caller knows as `tid`.
    pub fn aim(&mut self, caller: &Thread, call: &mut Call, tid: i32) -> io::Result<Verdict> {
        self.target = self.threads.known_as(caller, tid)?;
        call.wait = Wait::Never;
        let group = self.target.as_ref().map(|target| target.group());
        Ok(group.filter(|group| !caller.is_in(group)).map_or(Verdict::Run, Verdict::Join))
    }

    pub fn has_target(&self) -> bool {
        self.target.is_some()
    }

    pub fn log(&self, span: Span) {
        let is_recorded =
            |it: &&Rc<Thread>| self.threads.get(it.task()).is_some_and(|known| known.id == it.id);
        let Some(target) = self.target.as_ref().filter(is_recorded) else { return };
        let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
        for offset in (0..span.length).step_by(MAX_PAYLOAD) {
            let (address, wanted) =
                (span.start + offset, (span.length - offset).min(MAX_PAYLOAD as u64));
            let found = target.space().memory.peek(address, &mut buffer[..wanted as usize]);
            self.journal.log(target, &Event::Poke { address, bytes: Bytes(&buffer[..found]) });
        }
    }
}

/// The thread whose `/proc/PID/mem` a descriptor's link leads to.
pub fn owner_of_memory_file(link: &Path) -> Option<i32> {
    let path = fs::read_link(link).ok().filter(|path| path.ends_with("mem"))?;
    let tid = path.parent()?.file_name()?.to_str()?.parse().ok()?;
    (rustix::fs::statfs(link).ok()?.f_type as u32 == PROC_SUPER_MAGIC).then_some(tid)
}
