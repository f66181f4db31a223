//! What the recorder has to be told of rings, and has to say about them.

use std::rc::Rc;

use trace_format::{Addr, Event, Span, Stream};

use crate::record::memory::{Object, Placement};
use crate::tracee::Task;

/// It stands for the thread that has the baton. None of this fails, so that no step is left half done.
/// A `task` is that thread, or one of another process that shares a ring with it.
pub trait Witness {
    fn log(&self, task: Task, event: &Event);
    /// `bytes` are the last of those that `span` has been given.
    fn log_written(&self, task: Task, span: Span, bytes: &[u8]);
    fn log_sent(&self, task: Task, span: Span, stream: Option<Stream>);
    fn note_closed(&self, task: Task, fd: u32);
    fn warn(&self, message: String);

    /// The tasks of the thread's address space.
    fn sharers(&self) -> Vec<Task>;
    fn stream_at(&self, fd: u32) -> Option<Stream>;

    fn add_object(&self, size: u64, name: &str) -> Rc<Object>;
    fn log_view(&self, object: &Rc<Object>, placement: Placement);
    fn log_unmapped(&self, range: Span);
    /// Whether all of `range` still shows the object.
    fn shows(&self, range: Span, object: &Object) -> bool;
}

/// A mapping of a shadow, and that of the real ring which the program had asked for.
#[derive(Clone, Copy)]
pub struct View {
    pub shadow: Span,
    pub real: Addr,
    pub offset: u32,
    pub is_writable: bool,
}

/// Who sees a change to a shadow, and through which view of its start.
#[derive(Clone, Copy)]
pub struct Viewer<'a> {
    pub task: Task,
    pub view: View,
    pub witness: Option<&'a dyn Witness>,
}
