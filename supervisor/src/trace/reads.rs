//! The thread that makes events out of long stretches of a tracee's memory, or of a file.
//!
//! A tracee keeps still until its read is done. This thread never touches the trace's disk, so a stall
//! there holds up no tracee for as long as the queue has room. The writer's thread takes the events of
//! each read in their place among its other jobs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{io, mem};

use trace_format::Event;

use super::backlog::{Backlog, Cost, Errand, Ticket};
use super::inbox::Inbox;
use super::writer::CHUNK_TARGET;
use crate::sys::process::spawn_without_signals;

/// Takes the events that a job makes.
pub type Emit<'a> = &'a mut dyn FnMut(&Event);
pub type Producer = Box<dyn FnOnce(Emit) -> io::Result<()> + Send>;

pub enum Piece {
    Events(Vec<u8>),
    /// It is the last of each read.
    End(io::Result<()>),
}

pub struct Reader {
    backlog: Arc<Backlog>,
    pieces: Sender<Piece>,
    /// Most recordings never need the thread.
    thread: Option<Sender<(Producer, Errand)>>,
}

impl Reader {
    pub fn new(backlog: Arc<Backlog>) -> (Self, Inbox<Piece>) {
        let (pieces, inbox) = Inbox::new();
        (Self { backlog, pieces, thread: None }, inbox)
    }

    /// The writer's thread must already have been told to expect the pieces.
    pub fn start(&mut self, produce: Producer) -> Ticket {
        let (errand, ticket) = self.backlog.errand();
        self.thread = self.thread.take().or_else(|| self.spawn());
        match &self.thread {
            Some(thread) => drop(thread.send((produce, errand))),
            // The cgroup allows no more tasks.
            None => read(&self.backlog, &self.pieces, produce, errand),
        }
        ticket
    }

    fn spawn(&self) -> Option<Sender<(Producer, Errand)>> {
        let ((jobs, queue), backlog, pieces) =
            (mpsc::channel(), self.backlog.clone(), self.pieces.clone());
        let work = move || {
            queue.iter().for_each(|(produce, errand)| read(&backlog, &pieces, produce, errand))
        };
        spawn_without_signals("trace-reader", work).ok().map(|_| jobs)
    }
}

fn read(backlog: &Backlog, pieces: &Sender<Piece>, produce: Producer, errand: Errand) {
    let send = |buffer: &mut Vec<u8>| {
        let events = mem::take(buffer);
        if !events.is_empty() && errand.check().is_ok() && backlog.failure().is_none() {
            backlog.wait_for_room_to_read();
            backlog.add(Cost::Read(events.len()));
            let _ = pieces.send(Piece::Events(events));
        }
    };
    let mut buffer = Vec::new();
    let mut emit = |event: &Event| {
        postcard::to_io(event, &mut buffer).expect("every event has an encoding");
        if buffer.len() >= CHUNK_TARGET {
            send(&mut buffer);
        }
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| produce(&mut emit)));
    let outcome = outcome.unwrap_or_else(|_| Err(io::Error::other("the trace's reader panicked")));
    send(&mut buffer);
    let _ = pieces.send(Piece::End(errand.check().and(outcome)));
}
