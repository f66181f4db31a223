//! Writes to a process's memory by `process_vm_writev` and `/proc/PID/mem`. The writer first joins
//! that process's group, so that the write has a place in its schedule.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use linux_raw_sys::general::PROC_SUPER_MAGIC;
use trace_format::syscalls::Wait;
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, Span};
use zerocopy::IntoBytes;

use crate::procfs::LocalId;
use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::files::FileId;
use crate::record::journal::Journal;
use crate::record::memory::AddressSpaces;
use crate::record::model::{Thread, Threads, Turn};
use crate::record::syscalls::family::{Family, Verdict};
use crate::tracee::Task;

pub struct RemoteWrite {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    /// A recorded thread of the process that is written to.
    target: Option<Rc<Thread>>,
}

impl Family for RemoteWrite {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let caller = &turn.thread();
        let target = self.threads.known_as(caller, call.args[0] as i32)?;
        Ok(self.aim(caller, call, target))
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
            self.log(span)?;
        }
        Ok(())
    }
}

impl RemoteWrite {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { threads, journal, spaces, target: None }
    }

    /// For a call that writes to the file that a descriptor's link leads to. `None` unless that is a
    /// `/proc/PID/mem`.
    pub fn aim_at_file(
        &mut self,
        caller: &Thread,
        call: &mut Call,
        link: &Path,
    ) -> io::Result<Option<Verdict>> {
        let Some((path, tid)) = memory_file(link) else { return Ok(None) };
        let file = FileId::of(&fs::metadata(link)?);
        // The id in the path is that of the namespace which this `/proc` was mounted for.
        let target = if file.device == fs::metadata("/proc/self")?.dev() {
            let threads = &self.threads;
            threads.get(Task(tid)).or_else(|| threads.find(|it| it.process.pid == tid))
        } else if let Some(owner) = owner_of(caller, &path, file) {
            let id_of = |task: Task| LocalId::at(task.proc_path("").as_ref()).ok();
            let has_id = |task| id_of(task).as_ref() == Some(&owner);
            self.threads.find(|it| has_id(it.task()) || has_id(Task(it.process.pid)))
        } else {
            self.threads.known_as(caller, tid)?
        };
        Ok(Some(self.aim(caller, call, target)))
    }

    fn aim(&mut self, caller: &Thread, call: &mut Call, target: Option<Rc<Thread>>) -> Verdict {
        self.target = target;
        call.wait = Wait::Never;
        let group = self.target.as_ref().map(|target| target.group());
        group.filter(|group| !caller.is_in(group)).map_or(Verdict::Run, Verdict::Join)
    }

    pub fn has_target(&self) -> bool {
        self.target.is_some()
    }

    pub fn log(&self, span: Span) -> io::Result<()> {
        let is_recorded =
            |it: &&Rc<Thread>| self.threads.get(it.task()).is_some_and(|known| known.id == it.id);
        let Some(target) = self.target.as_ref().filter(is_recorded) else { return Ok(()) };
        let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
        for offset in (0..span.length).step_by(MAX_PAYLOAD) {
            let (address, wanted) =
                (span.start + offset, (span.length - offset).min(MAX_PAYLOAD as u64));
            let found = target.space().memory.peek(address, &mut buffer[..wanted as usize]);
            self.journal.log(target, &Event::Poke { address, bytes: Bytes(&buffer[..found]) });
        }
        self.spaces.sites().note_overwritten(target, span)
    }
}

/// The path of the `/proc/PID/mem` that a descriptor's link leads to, and the id in it.
pub fn memory_file(link: &Path) -> Option<(PathBuf, i32)> {
    let path = fs::read_link(link).ok().filter(|path| path.ends_with("mem"))?;
    let tid = path.parent()?.file_name()?.to_str()?.parse().ok()?;
    (rustix::fs::statfs(link).ok()?.f_type as u32 == PROC_SUPER_MAGIC).then_some((path, tid))
}

/// The thread whose memory `file` is, if its path still leads to it from the caller's root or ours.
fn owner_of(caller: &Thread, path: &Path, file: FileId) -> Option<LocalId> {
    let inside = Path::new(&caller.task().proc_path("root")).join(path.strip_prefix("/").ok()?);
    let leads_there = |path: &&Path| fs::metadata(path).is_ok_and(|it| FileId::of(&it) == file);
    LocalId::at([&inside, path].into_iter().find(leads_there)?.parent()?).ok()
}
