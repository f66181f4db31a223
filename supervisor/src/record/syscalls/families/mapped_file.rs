//! What a call that changes a file has to do if the file is mapped.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use trace_format::syscalls::Wait;
use trace_format::{Addr, Event};

use super::flush::Tails;
use crate::record::call::Call;
use crate::record::files::FileId;
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, Change};
use crate::record::model::Thread;
use crate::record::syscalls::family::Verdict;

pub struct MappedFile {
    journal: Rc<Journal>,
    spaces: Rc<AddressSpaces>,
    /// The object that the call changes, and a link to its file.
    target: Option<(Change, PathBuf)>,
    tails: Tails,
}

impl MappedFile {
    pub fn new(journal: Rc<Journal>, spaces: Rc<AddressSpaces>) -> Self {
        Self { journal, spaces, target: None, tails: Tails::default() }
    }

    /// Makes the file the call's target if it is mapped.
    pub fn aim(
        &mut self,
        thread: &Rc<Thread>,
        call: &mut Call,
        status: &Metadata,
        link: PathBuf,
    ) -> io::Result<Verdict> {
        let (objects, views) = (self.spaces.objects(), self.spaces.views());
        self.target = None;
        let (file, object) = (FileId::of(status), objects.file(status));
        if let Some(pending) = objects.pending_mapping(file).or_else(|| objects.pending_copy(file))
        {
            return Ok(Verdict::Await(pending));
        }
        let Some(object) = object else { return Ok(Verdict::Run) };
        if !object.is_in_use() {
            objects.forget_file(&object);
            return Ok(Verdict::Run);
        }
        views.make_mutable(&object);
        if let Some(group) = views.other_group_using(thread, &object) {
            return Ok(Verdict::Join(group));
        }
        self.spaces.note_change(thread, &object);
        // Memory changes while the call runs, so no other thread may.
        call.wait = Wait::Never;
        self.tails = Tails::of_object(thread, views, &object);
        self.target = Some((views.note_change(thread, object), link));
        Ok(Verdict::Run)
    }

    pub fn is_aimed(&self) -> bool {
        self.target.is_some()
    }

    /// After the call. Returns the file and its size, if there is a target.
    pub fn log_size(&self, thread: &Thread) -> io::Result<Option<(File, u64)>> {
        let Some((change, link)) = &self.target else { return Ok(None) };
        let (object, file) = (&change.object, File::open(link)?);
        let status = file.metadata()?;
        if !object.is_of(&status) {
            return Ok(None);
        }
        if status.len() != object.size() {
            self.journal.log(thread, &Event::ObjectResize { id: object.id, size: status.len() });
        }
        // What was stored past the old end may or may not have become part of the file.
        let (old, new) = (Addr(object.size()), Addr(status.len()));
        self.log_contents(thread, file.try_clone()?, old.0..old.page_up().min(new).0)?;
        self.tails.log(thread, &self.journal)?;
        object.restamp(&status);
        Ok(Some((file, status.len())))
    }

    pub fn log_contents(&self, thread: &Thread, file: File, part: Range<u64>) -> io::Result<()> {
        let Some(id) = self.target.as_ref().map(|(change, _)| change.object.id) else {
            return Ok(());
        };
        self.journal.log_file(thread, file, part, move |offset, bytes| Event::ObjectWrite {
            id,
            offset,
            bytes,
        })
    }
}
