//! `mmap`, which makes a view of an object unless it maps private zeros.

use std::fs::{self, File, Metadata};
use std::mem;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use linux_raw_sys::errno::ENODEV;
use linux_raw_sys::general::{
    HUGETLBFS_MAGIC, MAP_ANONYMOUS, MAP_DROPPABLE, MAP_HUGETLB, MAP_LOCKED, MAP_NORESERVE,
    MAP_POPULATE, MAP_SHARED, MAP_SHARED_VALIDATE, MAP_TYPE, OVERLAYFS_SUPER_MAGIC, PROT_EXEC,
    PROT_READ, PROT_WRITE,
};
use rrpage::record::maps_private_zeros;
use rustix::fs::makedev;
use trace_format::{Addr, PAGE_SIZE, Span};

use super::mapping::ChangeMappings;
use super::plain::refuse;
use super::ring;
use crate::procfs::maps::{self, Mapping};
use crate::record::call::Call;
use crate::record::completions::Completions;
use crate::record::failure::{Failure, Result};
use crate::record::files::{self, FileId};
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, Change, Expected, Placement, Request, TICK};
use crate::record::model::{Thread, Turn};
use crate::record::pending::Pending;
use crate::record::syscalls::family::{Family, Verdict};

/// A write through a ring that takes longer is waiting for something that the mapper may have to do.
const LONGEST_WAIT_FOR_REQUEST: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_micros(200);

pub struct Mmap {
    change: ChangeMappings,
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    completions: Rc<Completions>,
    began: Instant,
    /// The program gets a shadow in place of what it maps.
    is_ring: bool,
    /// Keeps writes off a file that is about to be copied.
    expected: Option<Rc<Expected>>,
    /// Makes writes to a file that is copied already take turns with this call.
    known: Option<Change>,
    has_waited_for_copy: bool,
}

impl Mmap {
    pub fn new(
        change: ChangeMappings,
        journal: Rc<Journal>,
        spaces: Rc<AddressSpaces>,
        completions: Rc<Completions>,
    ) -> Self {
        Self {
            change,
            journal,
            spaces,
            completions,
            began: Instant::now(),
            is_ring: false,
            expected: None,
            known: None,
            has_waited_for_copy: false,
        }
    }
}

impl Family for Mmap {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        self.spaces.objects().make_room();
        self.is_ring = self.completions.witness(turn, &mut |rings, stopped, witness| {
            rings.enter(stopped, call, Some(witness)).map(|()| rings.is_in_call(stopped.task()))
        })?;
        if self.is_ring {
            return Ok(Verdict::Run);
        }
        if call.args[3] as u32 & MAP_ANONYMOUS == 0
            && let Some(verdict) = self.prepare_file(turn, call)?
        {
            return Ok(verdict);
        }
        self.change.before(turn, call)
    }

    fn amend(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<i64> {
        Ok(if self.is_ring { ring::leave(&self.completions, turn, call, result)? } else { result })
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        if self.is_ring {
            return Ok(());
        }
        self.change.after(turn, call, result)?;
        let Ok(start) = u64::try_from(result).map(Addr) else { return Ok(()) };
        let (thread, range) = (&turn.thread(), Span::pages(start, call.args[1]));
        let protection = call.args[2] as u32 & (PROT_READ | PROT_WRITE | PROT_EXEC);
        if maps_private_zeros(&call.args) {
            self.spaces.note_protection(thread, protection);
        } else {
            self.log_object(thread, call, range, protection)?;
        }
        Ok(self.spaces.log_implied_exec(thread, range)?)
    }
}

impl Mmap {
    /// Returns a verdict if the call cannot run yet, or at all.
    fn prepare_file(&mut self, turn: &mut Turn, call: &Call) -> Result<Option<Verdict>> {
        let (thread, [_, length, _, flags, fd, offset]) = (&turn.thread(), call.args);
        let link = &files::link(thread.task(), fd as u32);
        let Ok(status) = fs::metadata(link) else { return Ok(None) };
        if status.file_type().is_socket() && is_tcp(link) {
            // Mapping one only spares a copy, and programs fall back to reading it.
            let why = "a mapped TCP socket would receive data unrecorded";
            return Ok(Some(refuse(&self.journal, call, ENODEV, why)));
        }
        if length <= PAGE_SIZE && status.size() == 0 && is_perf_event(link) {
            // This page only lets `rdpmc` spare a `read`, to which programs fall back.
            return Ok(Some(Verdict::fail(ENODEV)));
        }
        if !status.is_file() || !offset.is_multiple_of(PAGE_SIZE) {
            return Ok(None);
        }
        let (spaces, is_shared) = (self.spaces.clone(), is_shared(flags as u32));
        let part = offset..offset.saturating_add(Addr(length).page_up().0);
        let current = spaces.copies().current(&status, &part);
        if current.is_none()
            && let Some(pending) = self.expect(thread, fd as u32, &status)?
        {
            return Ok(Some(Verdict::Await(pending)));
        }
        if current.is_none()
            && self.began.elapsed() < LONGEST_WAIT_FOR_REQUEST
            && self.completions.rings().is_writing_to(FileId::of(&status))
        {
            // The kernel finishes most requests in the thread that made them, which may be this one.
            turn.ring_doorbell()?;
            return Ok(Some(Verdict::Await(Pending::until_time(Instant::now() + LOOK_INTERVAL))));
        }
        let writes_through = is_shared && files::is_open_for_writing(thread.task(), fd as u32)?;
        let mut object = current;
        // Once the mapping exists, a copy of what can change would hold up the whole group.
        let is_mutable = writes_through || object.as_ref().is_some_and(|it| it.is_mutable());
        if is_mutable && !self.has_waited_for_copy && File::open(link).is_ok() {
            let request = Request { link, name: None, part, is_shared, writes_through };
            object = Some(spaces.copies().provide(thread, &request)?);
        }
        let copy = object.as_ref().filter(|_| is_mutable).and_then(|it| it.pending_copy());
        self.known = object.map(|object| spaces.views().note_mapping(thread, object));
        let copy = copy.filter(|_| !mem::replace(&mut self.has_waited_for_copy, true));
        Ok(copy.map(Verdict::Await))
    }

    /// Keeps writes off a file that is to be copied, and returns what has to happen before that.
    fn expect(&mut self, thread: &Thread, fd: u32, status: &Metadata) -> Result<Option<Pending>> {
        if self.expected.is_some() {
            return Ok(None);
        }
        // Only its time of birth tells a file from the copy that overlayfs makes to write to.
        let age = status.created().ok().and_then(|born| born.elapsed().ok());
        if let Some(rest) = age.and_then(|age| TICK.checked_sub(age))
            && !files::is_open_for_writing(thread.task(), fd)?
            && files::system_of(&files::link(thread.task(), fd))? == OVERLAYFS_SUPER_MAGIC
        {
            return Ok(Some(Pending::until_time(Instant::now() + rest)));
        }
        let (expected, writers) = self.spaces.objects().expect(FileId::of(status));
        self.expected = Some(expected);
        Ok(writers)
    }

    fn log_object(
        &self,
        thread: &Thread,
        call: &Call,
        mut range: Span,
        protection: u32,
    ) -> Result<()> {
        let (flags, fd, offset) = (call.args[3] as u32, call.args[4] as u32, call.args[5]);
        let shared = is_shared(flags);
        let link = files::link(thread.task(), fd);
        let status = (flags & MAP_ANONYMOUS == 0).then(|| fs::metadata(&link)).transpose()?;
        let status = status.filter(|status| !is_dev_zero(status));
        if shared || status.is_none() {
            self.spaces.note_protection(thread, protection);
        }
        if flags & MAP_TYPE == MAP_DROPPABLE {
            // A `fork` wipes it.
            thread.space().slot.has_fork_advice.store(true, Relaxed);
        }
        let is_huge = match &status {
            Some(status) => {
                status.blksize() > PAGE_SIZE && files::system_of(&link)? == HUGETLBFS_MAGIC
            }
            None => flags & MAP_HUGETLB != 0,
        };
        if is_huge {
            // The kernel has rounded the length up, and merges no such mapping with another.
            range = maps::at(thread.task(), range.start)?.range;
        }
        let placement = Placement { range, protection, offset: 0, writes_through: shared };
        let add_memory = |size| self.spaces.objects().add_memory(size, "");
        match status {
            // With no huge page to be had, every access raises `SIGBUS`, as past an object's end.
            None if is_huge
                && flags & MAP_NORESERVE != 0
                && thread.space().memory.peek(range.start, &mut [0]) == 0 =>
            {
                self.spaces.log_view(thread, &add_memory(0), placement)?
            }
            None if shared => self.spaces.log_view(thread, &add_memory(range.length), placement)?,
            None => self.spaces.log_zeros(thread, range, protection)?,
            Some(status) if status.is_file() => {
                let writes_through = shared && files::is_open_for_writing(thread.task(), fd)?;
                let placement = Placement { offset, writes_through, ..placement };
                self.spaces.log_file_view(thread, (&link, None), placement, !shared)?;
                if flags & (MAP_POPULATE | MAP_LOCKED) != 0 || self.spaces.locks_memory(thread) {
                    let (inode, name) = (status.ino(), link);
                    let mapping =
                        Mapping { range, protection, shared, offset, device: [0; 2], inode, name };
                    self.spaces.log_copies_in(thread, &[mapping])?;
                }
            }
            Some(_) => {
                let name = fs::read_link(&link)?;
                return Err(Failure::MustEnd(format!(
                    "it has mapped {name:?}, which is not a regular file"
                )));
            }
        }
        Ok(())
    }
}

fn is_shared(flags: u32) -> bool {
    matches!(flags & MAP_TYPE, MAP_SHARED | MAP_SHARED_VALIDATE)
}

fn is_dev_zero(status: &Metadata) -> bool {
    status.file_type().is_char_device() && status.rdev() == makedev(1, 5)
}

fn is_tcp(link: &Path) -> bool {
    let mut name = [0; 32];
    rustix::fs::getxattr(link, "system.sockprotoname", &mut name[..]).is_ok()
        && name.starts_with(b"TCP")
}

fn is_perf_event(link: &Path) -> bool {
    fs::read_link(link).is_ok_and(|name| name == Path::new("anon_inode:[perf_event]"))
}
