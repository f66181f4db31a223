//! What a snapshot takes from the program itself.

use std::io;
use std::ops::Range;

use trace_format::{ObjectId, Registers, Span, ThreadId};

/// A program that stands where the events have brought it.
pub trait Source {
    fn thread(&self, id: ThreadId) -> io::Result<ThreadState>;

    /// Gives `sink` the wanted pages, each at most once. It takes out of `wanted` any part of an
    /// object that the program can no longer reach, or that the trace gets anew before it can.
    fn read(&mut self, wanted: &mut Wanted, sink: Sink) -> io::Result<()>;

    /// Learns what has become of the snapshot.
    fn conclude(&mut self, _outcome: &io::Result<()>) {}
}

/// Takes whole pages, with the address or the offset of the first.
pub type Sink<'a> = &'a mut dyn FnMut(Target, u64, &[u8]) -> io::Result<()>;

#[derive(Clone)]
pub struct ThreadState {
    pub registers: Registers,
    /// As in `Event::SetRegisters`.
    pub extended: Vec<u8>,
    /// If it is known better than the events have it.
    pub name: Option<Vec<u8>>,
    pub ignored_signals: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// An address space, by its oldest thread.
    Space(ThreadId),
    Object(ObjectId),
}

#[derive(Default)]
pub struct Wanted {
    /// The private mappings of each address space. Only their pages that no file backs are wanted.
    pub spaces: Vec<(ThreadId, Vec<Span>)>,
    pub objects: Vec<ChangedObject>,
    /// The source lists here the wanted pages that it leaves out, since the last whole snapshot has them.
    pub unchanged: Vec<(ThreadId, Vec<Span>)>,
}

/// An object that may differ from its first contents. Its holes are not wanted.
pub struct ChangedObject {
    pub id: ObjectId,
    /// In order, and in whole pages.
    pub changed: Vec<Range<u64>>,
    pub views: Vec<View>,
}

#[derive(Clone, Copy)]
pub struct View {
    /// The oldest thread of its address space.
    pub thread: ThreadId,
    pub range: Span,
    pub offset: u64,
    pub is_shared: bool,
}
