//! The memory that the program takes for a ring.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use linux_raw_sys::general::PROT_WRITE;
use trace_format::{Addr, Bytes, Event, Span};

use super::home::Caller;
use super::witness::{View, Viewer, Witness};
use crate::record::arena::map_part;
use crate::record::memory::{Object, Placement};
use crate::sys::arena::create;
use crate::sys::words::Words;
use crate::tracee::Task;

pub struct Shadow {
    file: OwnedFd,
    pub words: Words,
    size: u32,
    /// How much of it is not zeros at first.
    header: u32,
    /// The trace has it from its first mapping on.
    object: Option<Rc<Object>>,
}

impl Shadow {
    pub fn new(size: u32, header: &[u8]) -> io::Result<Self> {
        let file = create(size as usize)?;
        let words = Words::map(file.as_fd(), 0, size)?;
        words.write(0, header);
        Ok(Self { file, words, size, header: header.len() as u32, object: None })
    }

    /// Gives the program a view in place of `real`.
    pub fn map(
        &mut self,
        caller: &mut Caller,
        name: &str,
        real: Span,
        offset: u32,
        protection: u32,
    ) -> io::Result<View> {
        let (memory, anywhere) = (&caller.home.memory, Span { start: Addr::NULL, ..real });
        let start = map_part(
            caller.stopped,
            memory,
            self.file.as_fd(),
            offset.into(),
            anywhere,
            protection,
        )?;
        let range = Span { start, ..real };
        if let Some(witness) = caller.witness {
            if self.object.is_none() {
                self.object = Some(witness.add_object(self.size.into(), name));
                self.log_change(caller.stopped.task(), None, witness, 0, self.header);
            }
            let placement =
                Placement { range, protection, offset: offset.into(), writes_through: true };
            self.object.iter().for_each(|object| witness.log_view(object, placement));
        }
        Ok(View {
            shadow: range,
            real: real.start,
            offset,
            is_writable: protection & PROT_WRITE != 0,
        })
    }

    pub fn is_shown_by(&self, view: &View, witness: &dyn Witness) -> bool {
        self.object.as_ref().is_some_and(|object| witness.shows(view.shadow, object))
    }

    /// Logs bytes that have been changed.
    pub fn log(&self, viewer: Viewer, offset: u32, length: u32) {
        if let Some(witness) = viewer.witness.filter(|_| length != 0) {
            self.log_change(viewer.task, Some(viewer.view), witness, offset, length);
        }
    }

    pub fn set(&self, viewer: Viewer, offset: u32, value: u32) {
        self.words.set(offset, value);
        self.log(viewer, offset, 4);
    }

    fn log_change(
        &self,
        task: Task,
        view: Option<View>,
        witness: &dyn Witness,
        offset: u32,
        length: u32,
    ) {
        let Some(id) = self.object.as_ref().map(|it| it.id) else { return };
        let mut bytes = vec![0; length as usize];
        self.words.read(offset, &mut bytes);
        let view =
            view.filter(|it| it.is_writable && u64::from(offset + length) <= it.shadow.length);
        for (offset, bytes) in
            (u64::from(offset)..).step_by(1 << 16).zip(bytes.chunks(1 << 16).map(Bytes))
        {
            let event = match view {
                Some(view) => Event::Write { address: view.shadow.start + offset, bytes },
                None => Event::ObjectWrite { id, offset, bytes },
            };
            witness.log(task, &event);
        }
    }
}
