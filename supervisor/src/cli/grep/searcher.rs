//! Reads the trace in step with the replay's tap, and gives each piece to the channel that it went through.

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use rrpage::replay::tap::{Direction, Piece};
use syscalls::Sysno;
use trace_format::syscalls::Args;
use trace_format::{Event, ProcessId};

use super::descriptors::{Descriptors, Returned, socket_name};
use super::lines::Origin;
use super::report::Report;
use crate::cli::complain;
use crate::replay::Tapped;
use crate::trace::{Context, Cursor, Trace};

pub struct Searcher {
    /// That of the next event.
    index: u64,
    context: Context,
    direction: Direction,
    processes: BTreeMap<ProcessId, Process>,
    /// The descriptors that a call for a pair of them has just written.
    pair: Vec<u8>,
    /// How many bytes the kernel copied between descriptors, and how many of those the trace holds.
    copied: u64,
    copied_and_seen: u64,
    report: Report,
}

struct Process {
    descriptors: Descriptors,
    threads: u32,
}

impl Searcher {
    pub fn new(trace: &Trace, direction: Direction, report: Report) -> Self {
        let first = Process { descriptors: Descriptors::of_first_process(), threads: 1 };
        Self {
            index: trace.first_index(),
            context: Context::new(trace),
            direction,
            processes: [(ProcessId(1), first)].into(),
            pair: Vec::new(),
            copied: 0,
            copied_and_seen: 0,
            report,
        }
    }

    /// Returns whether anything matched.
    pub fn run(mut self, mut cursor: Cursor, blocks: Receiver<Tapped>) -> Result<bool> {
        for block in &blocks {
            let pieces: Vec<_> = block.pieces().collect();
            for of_call in pieces.chunk_by(|a, b| a.0 == b.0) {
                self.read_through(&mut cursor, of_call[0].0, of_call)?;
            }
            self.report.flush()?;
        }
        // Damage ends the replay too, which reports it.
        let _ = self.read_through(&mut cursor, u64::MAX, &[]);
        for mut process in std::mem::take(&mut self.processes).into_values() {
            process.descriptors.close(..);
            end_closed(&mut process.descriptors, &mut self.report);
        }
        self.report.flush()?;
        if let unseen @ 1.. = self.copied.saturating_sub(self.copied_and_seen) {
            complain(format_args!(
                "warning: {unseen} bytes were not searched, as the kernel copied them from one descriptor to another"
            ));
        }
        Ok(self.report.has_matched())
    }

    /// Follows the events up to and including the one at `last`, for which the tap has `pieces`.
    fn read_through(
        &mut self,
        cursor: &mut Cursor,
        last: u64,
        pieces: &[(u64, Piece, &[u8])],
    ) -> Result<()> {
        while self.index <= last {
            // This has to keep up with the replay, so it decodes each event only once.
            let chunk = cursor.rest_of_chunk()?;
            let (mut rest, mut length) = (chunk, 0);
            while self.index <= last
                && let Some(event) =
                    Event::take(&mut rest).filter(|it| !matches!(it, Event::End { .. }))
            {
                self.context.pass(&event);
                self.follow(&event, if self.index == last { pieces } else { &[] });
                (self.index, length) = (self.index + 1, chunk.len() - rest.len());
            }
            if length == 0 {
                // This is the end of the trace, or damage that the cursor can name.
                return cursor.read().map(drop);
            }
            cursor.skip(length);
        }
        Ok(())
    }

    fn follow(&mut self, event: &Event, pieces: &[(u64, Piece, &[u8])]) -> Option<()> {
        if matches!(event, Event::Enter(_) | Event::Switch(_) | Event::Clock(_)) {
            return None;
        }
        let id = self.context.thread.ids?.process;
        match *event {
            Event::Return(result) => self.finish_call(id, self.call()?, result, pieces)?,
            Event::Completion(done) => {
                let (call, name) =
                    (Sysno::new(done.number as usize)?, [(0, Piece::Name, done.name.0)]);
                let made = (call, done.syscall_args(), self.origin(self.context.stops)?);
                self.finish_call(
                    id,
                    made,
                    done.result,
                    if pieces.is_empty() { &name } else { pieces },
                )?
            }
            Event::Write { bytes, .. } if bytes.0.len() == 8 => bytes.0.clone_into(&mut self.pair),
            Event::OutputCopy { bytes, .. } if self.direction == Direction::Written => {
                let (call, args, origin) = self.call()?;
                let fd = args[if matches!(call, Sysno::sendfile) { 0 } else { 2 }] as u32;
                let channel =
                    &mut *self.processes.get_mut(&id)?.descriptors.channel(fd).borrow_mut();
                self.report.add(&mut channel.lines, &channel.name, bytes.0, origin);
                self.copied_and_seen += bytes.0.len() as u64;
            }
            Event::Spawn(spawn) if spawn.process == id => self.processes.get_mut(&id)?.threads += 1,
            Event::Spawn(spawn) => {
                let descriptors = self.processes.get(&id)?.descriptors.fork();
                self.processes.insert(spawn.process, Process { descriptors, threads: 1 });
            }
            Event::Exec(_) => {
                // One that a snapshot brings in has descriptors whose origins are unknown.
                let unknown =
                    || Process { descriptors: Descriptors::of_first_process(), threads: 1 };
                let descriptors = &mut self.processes.entry(id).or_insert_with(unknown).descriptors;
                descriptors.exec();
                end_closed(descriptors, &mut self.report);
            }
            Event::Exit { .. } => {
                let process = self.processes.get_mut(&id)?;
                process.threads -= 1;
                if process.threads == 0 {
                    let mut descriptors = self.processes.remove(&id)?.descriptors;
                    descriptors.close(..);
                    end_closed(&mut descriptors, &mut self.report);
                }
            }
            _ => {}
        }
        Some(())
    }

    /// The call that the current thread is in.
    fn call(&self) -> Option<(Sysno, Args, Origin)> {
        let (call, event) = self.context.thread.call.as_ref()?;
        let args = std::array::from_fn(|position| call.args.get(position).copied().unwrap_or(0));
        Some((Sysno::new(call.number as usize)?, args, self.origin(*event)?))
    }

    fn origin(&self, event: u64) -> Option<Origin> {
        let (time, ids) = (self.context.thread.time, self.context.thread.ids?);
        Some(Origin { event, time, pid: ids.pid, tid: ids.tid })
    }

    fn finish_call(
        &mut self,
        id: ProcessId,
        (call, args, origin): (Sysno, Args, Origin),
        result: i64,
        pieces: &[(u64, Piece, &[u8])],
    ) -> Option<()> {
        let descriptors = &mut self.processes.get_mut(&id)?.descriptors;
        if pieces.iter().all(|(_, piece, _)| *piece == Piece::Name) {
            if matches!(call, Sysno::sendfile | Sysno::splice | Sysno::copy_file_range) {
                self.copied = self.copied.saturating_add(result.max(0) as u64);
            }
            let is_pair = matches!(call, Sysno::pipe | Sysno::pipe2 | Sysno::socketpair);
            let data = if is_pair { &self.pair } else { pieces.first().map_or(&[][..], |it| it.2) };
            descriptors.follow(&Returned { call, args, result, event: origin.event, data });
            end_closed(descriptors, &mut self.report);
            return Some(());
        }

        let channel = &mut *descriptors.channel(args[0] as u32).borrow_mut();
        let offset = offset_given(call, &args);
        // A request on a pipe or a socket usually has an offset of zero, which means nothing.
        let is_request =
            self.context.thread.call.as_ref().is_none_or(|it| it.0.number != call.id() as u32);
        if offset != channel.position && !(is_request && offset == Some(0)) {
            self.report.end_line(&mut channel.lines, &channel.name);
        }
        channel.position = offset.map(|offset| offset.wrapping_add(result as u64));
        let mut peer = None;
        for (number, &(_, piece, bytes)) in pieces.iter().enumerate() {
            if piece == Piece::Name {
                peer = socket_name(bytes);
                continue;
            }
            let name = peer.as_ref().unwrap_or(&channel.name);
            self.report.add(&mut channel.lines, name, bytes, origin);
            if channel.has_messages
                && pieces.get(number + 1).is_none_or(|next| next.1 != Piece::MoreData)
            {
                self.report.end_line(&mut channel.lines, name);
            }
        }
        Some(())
    }
}

/// A line does not go on from one place in a file to another.
fn offset_given(call: Sysno, args: &Args) -> Option<u64> {
    use Sysno::{pread64, preadv, preadv2, pwrite64, pwritev, pwritev2};
    let has_offset = matches!(call, pread64 | preadv | preadv2 | pwrite64 | pwritev | pwritev2);
    Some(args[3]).filter(|offset| has_offset && *offset != u64::MAX)
}

fn end_closed(descriptors: &mut Descriptors, report: &mut Report) {
    descriptors
        .closed
        .drain(..)
        .for_each(|mut channel| report.end_line(&mut channel.lines, &channel.name));
}
