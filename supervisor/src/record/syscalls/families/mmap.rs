//! `mmap`, which makes a view of an object unless it maps private zeros.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;

use linux_raw_sys::errno::ENODEV;
use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_PRIVATE, MAP_TYPE, PROT_EXEC, PROT_READ, PROT_WRITE,
};
use rustix::fs::makedev;
use trace_format::{Addr, Span};

use super::mapping::ChangeMappings;
use super::plain::refuse;
use crate::record::call::Call;
use crate::record::failure::{Failure, Result};
use crate::record::files::{self, FileId};
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, Expected, Placement};
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

pub struct Mmap {
    change: ChangeMappings,
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    /// Keeps writes off a file that is about to be copied.
    expected: Option<Rc<Expected>>,
}

impl Mmap {
    pub fn new(change: ChangeMappings, journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { change, journal, spaces, expected: None }
    }
}

impl Family for Mmap {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let verdict = self.change.before(turn, call)?;
        if !matches!(verdict, Verdict::Run) || call.args[3] as u32 & MAP_ANONYMOUS != 0 {
            return Ok(verdict);
        }
        let link = files::link(turn.task(), call.args[4] as u32);
        let Ok(status) = fs::metadata(&link) else { return Ok(Verdict::Run) };
        if status.file_type().is_socket() && is_tcp(&link) {
            // Mapping one only spares a copy, and programs fall back to reading it.
            return Ok(refuse(
                &self.journal,
                call,
                ENODEV,
                "a mapped TCP socket would receive data unrecorded",
            ));
        }
        if status.is_file()
            && self.expected.is_none()
            && self.spaces.current_object(&status)?.is_none()
        {
            let (expected, writers) = self.spaces.objects().expect(FileId::of(&status));
            self.expected = Some(expected);
            return Ok(writers.map_or(Verdict::Run, Verdict::Await));
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let (thread, [_, length, protection, flags, fd, offset]) = (&turn.thread(), call.args);
        let (flags, fd) = (flags as u32, fd as u32);
        let protection = protection as u32 & (PROT_READ | PROT_WRITE | PROT_EXEC);
        let (shared, anonymous) = (flags & MAP_TYPE != MAP_PRIVATE, flags & MAP_ANONYMOUS != 0);
        if result >= 0 && (shared || anonymous) {
            self.spaces.note_protection(thread, protection);
        }
        self.change.after(turn, call, result)?;
        if result < 0 || (anonymous && !shared) {
            return Ok(());
        }
        let (range, link) =
            (Span::pages(Addr(result as u64), length), files::link(thread.task(), fd));
        let status = (!anonymous).then(|| fs::metadata(&link)).transpose()?;
        match status.filter(|status| !is_dev_zero(status)) {
            None if shared => {
                let object = self.spaces.objects().add_memory(range.length, "");
                let placement = Placement { range, protection, offset: 0, writes_through: true };
                self.spaces.log_view(thread, &object, placement)?;
            }
            None => {
                self.spaces.note_protection(thread, protection);
                self.spaces.log_zeros(thread, range, protection);
            }
            Some(status) if status.is_file() => {
                let writes_through = shared && files::is_open_for_writing(thread.task(), fd)?;
                let placement = Placement { range, protection, offset, writes_through };
                self.spaces.log_file_view(thread, (&link, None), placement, !shared)?;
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

fn is_dev_zero(status: &Metadata) -> bool {
    status.file_type().is_char_device() && status.rdev() == makedev(1, 5)
}

fn is_tcp(link: &Path) -> bool {
    let mut name = [0; 32];
    rustix::fs::getxattr(link, "system.sockprotoname", &mut name[..]).is_ok()
        && name.starts_with(b"TCP")
}
