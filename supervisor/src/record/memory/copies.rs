//! Gives the trace what a file holds, as far as it is mapped.
//!
//! An object starts with a copy of the part of its file that is mapped first, and each part that is
//! mapped later is logged as a write to it. So a mapping costs what it shows, however large its file
//! is. Programs and libraries are copied whole, since a debugger needs that. So is a small file that
//! has long been left alone, which traces can then share.

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use object::elf::ELFMAG;
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, Span};

use super::object::Object;
use super::objects::Objects;
use super::origin::Origin;
use super::outsiders::Outsiders;
use super::views::View;
use crate::record::failure::{Failure, Result};
use crate::record::files;
use crate::record::journal::Journal;
use crate::record::model::Thread;
use crate::record::pending::Pending;
use crate::trace::SETTLED;
use crate::tracee::Memory;

const LARGEST_WHOLE_COPY: u64 = 32 << 20;
/// Replay holds an object in memory, so one that has this much takes no further parts once it is idle.
const MOST_PARTS: u64 = 128 << 20;

/// What a mapping asks of a file.
pub struct Request<'a> {
    /// It leads to the file.
    pub link: &'a Path,
    /// What to call the file, if `link` does not say.
    pub name: Option<&'a Path>,
    pub part: Range<u64>,
    pub is_shared: bool,
    pub writes_through: bool,
}

impl Request<'_> {
    fn file_name(&self) -> io::Result<PathBuf> {
        self.name.map_or_else(|| fs::read_link(self.link), |name| Ok(name.to_owned()))
    }
}

pub struct Copies {
    journal: Rc<Journal>,
    objects: Rc<Objects>,
    outsiders: Rc<Outsiders>,
}

impl Copies {
    pub(super) fn new(
        journal: Rc<Journal>,
        objects: Rc<Objects>,
        outsiders: Rc<Outsiders>,
    ) -> Self {
        Self { journal, objects, outsiders }
    }

    /// The object that has what the file holds now, unless it has to be copied afresh to show `part`.
    pub fn current(&self, status: &Metadata, part: &Range<u64>) -> Option<Rc<Object>> {
        let object = self.objects.file(status)?;
        let (origin, is_in_use) = (object.origin.as_ref()?, object.is_in_use());
        // While nobody had it mapped, anything may have happened to it.
        let is_current = if object.is_mutable() {
            object.users().has_writer() || (is_in_use && object.size() == status.len())
        } else {
            origin.is_surely_unchanged(status)
                || (origin.has_stamp(status) && !object.was_mapped())
                || (!origin.looks_changed(status) && is_in_use)
        };
        let is_full = !is_in_use && object.stored_bytes() >= MOST_PARTS && object.lacks(part);
        (is_current && !is_full).then_some(object)
    }

    /// The object for a mapping. Its [copy](Object::pending_copy) may still be under way.
    pub fn provide(&self, thread: &Thread, request: &Request) -> Result<Rc<Object>> {
        self.find_or_copy(thread, request).map_err(|error| {
            let name = fs::read_link(request.link).unwrap_or_else(|_| request.link.into());
            Failure::from(error).context(format_args!("cannot copy the mapped file {name:?}"))
        })
    }

    /// Starts the copy for a mapping that a running process has, before any thread is recorded.
    pub(super) fn prepare(&self, request: &Request) -> io::Result<Rc<Object>> {
        let status = fs::metadata(request.link)?;
        self.current(&status, &request.part).map_or_else(|| self.copy(request, &status), Ok)
    }

    fn copy(&self, request: &Request, status: &Metadata) -> io::Result<Rc<Object>> {
        let file = File::open(request.link)?;
        let whole = is_copied_whole(&file, status, request).then_some(0..u64::MAX);
        self.objects.add_file(file, request.file_name()?, whole.as_ref().unwrap_or(&request.part))
    }

    fn find_or_copy(&self, thread: &Thread, request: &Request) -> io::Result<Rc<Object>> {
        let Request { link, ref part, is_shared, .. } = *request;
        let status = fs::metadata(link)?;
        let object = match self.current(&status, part) {
            Some(object) => object,
            None => {
                if let Some(stale) = self.objects.file(&status).filter(|it| it.is_in_use()) {
                    self.outsiders.warn_of_change(&request.file_name()?);
                    if !stale.is_mutable() {
                        self.outsiders.check_file(thread, &stale)?;
                    }
                }
                self.copy(request, &status)?
            }
        };
        if object.lacks(part) {
            self.log_from_file(thread, &object, File::open(link)?, part.clone())?;
        }
        object.origin.iter().for_each(|origin| origin.note_mapping(link, &status, is_shared));
        Ok(object)
    }

    /// For a view that is about to show `length` more bytes from `end` on. Returns what to wait for.
    pub fn prepare_growth(
        &self,
        thread: &Thread,
        view: &View,
        end: Addr,
        length: u64,
    ) -> io::Result<Option<Pending>> {
        let part = view.over(Span { start: end, length }).part();
        self.log_from_origin(thread, &view.object, part)?;
        Ok(view.object.pending_copy().filter(|_| view.object.is_mutable()))
    }

    /// For a view that has grown, whose file may have no name any more.
    pub(super) fn complete(&self, thread: &Thread, view: &View) -> io::Result<()> {
        self.log_from_origin(thread, &view.object, view.part())?;
        for part in view.object.take_missing(view.part()) {
            let (id, memory) = (view.object.id, Memory::open(thread.task())?);
            let start = view.range.start + (part.start - view.offset);
            self.journal.log_read(thread, part.end - part.start, move |emit| {
                let mut buffer = vec![0; MAX_PAYLOAD];
                for offset in part.clone().step_by(MAX_PAYLOAD) {
                    let piece = &mut buffer[..(part.end - offset).min(MAX_PAYLOAD as u64) as usize];
                    let length = memory.peek(start + (offset - part.start), piece);
                    emit(&Event::ObjectWrite { id, offset, bytes: Bytes(&piece[..length]) });
                }
                Ok(())
            })?;
            self.journal.last_read(thread).into_iter().for_each(|it| view.object.note_read(it));
        }
        Ok(())
    }

    fn log_from_origin(
        &self,
        thread: &Thread,
        object: &Object,
        part: Range<u64>,
    ) -> io::Result<()> {
        let file = object.origin.as_ref().filter(|_| object.lacks(&part)).and_then(Origin::open);
        match file.filter(|file| file.metadata().is_ok_and(|status| object.is_of(&status))) {
            Some(file) => self.log_from_file(thread, object, file, part),
            None => Ok(()),
        }
    }

    fn log_from_file(
        &self,
        thread: &Thread,
        object: &Object,
        file: File,
        part: Range<u64>,
    ) -> io::Result<()> {
        let (id, parts) = (object.id, object.take_missing(part));
        let length = parts.iter().map(|it| it.end - it.start).sum();
        let read = self.journal.start_read(thread, length, move |emit| {
            files::read_data(&file, &parts, &mut |offset, bytes| {
                emit(&Event::ObjectWrite { id, offset, bytes: Bytes(bytes) })
            })
        })?;
        read.into_iter().for_each(|ticket| object.note_read(ticket));
        Ok(())
    }
}

fn is_copied_whole(file: &File, status: &Metadata, request: &Request) -> bool {
    let age = status.modified().ok().and_then(|time| time.elapsed().ok());
    let mut magic = [0; 4];
    (age > Some(SETTLED) && status.len() <= LARGEST_WHOLE_COPY && !request.writes_through)
        || (file.read_exact_at(&mut magic, 0).is_ok() && magic == ELFMAG)
}
