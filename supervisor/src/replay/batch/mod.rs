//! Hands runs of plain events to `rrpage`, which replays them with no ptrace stop.
//!
//! A *batch* holds events of one process: syscalls, their results, hot `rdtsc`s, switches between its threads,
//! output, and changes to its mappings. Only `rrpage` can make those changes, so one of them always
//! starts a batch, even a batch of one.
//!
//! A batch ends early if the observer stops it, or at an event that `rrpage` cannot play. What was
//! played until then counts, and the event is left to the replayer, which can tell what is wrong.
//! The rest of the batch was laid out for nothing. So batches start small, double in size each time
//! that one is played to its end, and start small again after one that is not.

mod plan;
mod player;
mod time_stamps;

use std::io;

use anyhow::{Result, anyhow};
use linux_raw_sys::errno::{ENOMEM, EPERM};
use rrpage::layout::IMAGE;
use rrpage::replay::{EVENTS, OUTPUT};
use trace_format::Event;

use self::plan::{Plan, Start};
pub use self::plan::{changes_mappings, starts_with};
use super::channel::Channel;
use super::error::damaged;
use super::objects::Objects;
use super::observer::{Halt, Observer};
use super::output::{Author, Output};
use super::position::Position;
use super::processes::Processes;
use super::stops::Arrival;

/// How many bytes of events the first batch may hold.
const SMALLEST: usize = 2 << 10;

pub struct Batcher {
    channel: Channel,
    /// How many bytes of events the next batch may hold.
    size: usize,
}

/// How a batch ended, and so what remains to be done about the event that is now the next.
pub enum Ended {
    /// It ended between two events, and the next may start another batch.
    BetweenEvents,
    /// The observer claimed a stop of the thread that was running to the next event.
    Claimed,
    /// That thread has arrived somewhere, which has yet to be checked against the event.
    Arrived(Arrival),
    /// `rrpage` was interrupted or could not play the next event, which has to be played alone.
    Unplayed,
}

impl Batcher {
    pub fn new(channel: Channel) -> Self {
        Self { channel, size: SMALLEST }
    }

    /// Plays a batch, whose first event is one that [`starts_with`] accepts.
    pub fn play(
        &mut self,
        position: &mut Position,
        processes: &mut Processes,
        objects: &Objects,
        output: &Output,
        observer: &mut dyn Observer,
    ) -> Result<Ended> {
        processes.current_mut()?.1.host_to_change()?;
        let (index, event_number, mut cursor) =
            (position.index(), position.event_number(), position.cursor());
        let events = cursor.rest_of_chunk()?;
        let events = &events[..events.len().min(EVENTS.length as usize)];
        let make_plan = |processes: &Processes, size, observer: &dyn Observer| {
            Plan::new(Start { index, event_number, processes, objects }, events, size, observer)
        };
        let plan = make_plan(processes, self.size, observer);
        if plan.exposes_file {
            processes.invalidate_views();
        }
        for &id in &plan.objects {
            self.channel.send(objects.file_to_map(id)?)?;
        }
        player::lay_out(processes, &plan, &events[..plan.bytes], output.tap.as_ref())?;

        let (task, memory) = processes.current_mut()?.1.host_to_change()?.parts();
        let diverted = plan.time_stamps.iter().filter_map(|site| site.divert(memory).transpose());
        let diverted = diverted.collect::<io::Result<Vec<_>>>()?;
        let (halt, registers) = player::run(task, observer)?;
        diverted.iter().try_for_each(|site| site.undo(memory))?;
        let control = player::collect(processes, &plan, &registers)?;
        for (id, _) in &plan.threads {
            let registers = &mut processes.thread_mut(*id)?.0.registers;
            diverted.iter().for_each(|site| site.correct(registers));
        }
        if let Some(tap) = &output.tap {
            tap.after_batch(processes.current()?.1.host_to_read().task(), index, control.tapped)?;
        }
        let done = (control.done as usize).min(plan.bytes);
        if done == plan.bytes {
            self.size = (2 * plan.bytes).max(self.size);
            return commit(&plan, position, processes, output).map(|()| Ended::BetweenEvents);
        }
        self.size = SMALLEST;
        self.channel.clear();
        commit(&make_plan(processes, done, observer), position, processes, output)?;

        let entry = position.peek()?.expect("the batch held another event");
        let (event, is_in_program) = (entry.event(), !IMAGE.contains(registers.ip()));
        Ok(match halt {
            Halt::Claimed => Ended::Claimed,
            _ if control.errno != 0 => return Err(refused(&event, control.errno)),
            Halt::Fault(info) if is_in_program => Ended::Arrived(Arrival::Fault(info.signal())),
            Halt::Syscall if is_in_program => {
                processes.current_mut()?.0.registers.rax = registers.orig_rax;
                Ended::Arrived(Arrival::Syscall)
            }
            _ if !changes_mappings(&event) => Ended::Unplayed,
            _ if control.length == 0 => Ended::BetweenEvents,
            _ => return Err(refused(&event, 0)),
        })
    }
}

/// Catches up with the events that `rrpage` has played.
fn commit(
    plan: &Plan,
    position: &mut Position,
    processes: &mut Processes,
    output: &Output,
) -> Result<()> {
    let (thread, space) = processes.current_mut()?;
    let (pid, task) = (thread.process.pid, space.host_to_read().task());
    plan.remapped.iter().for_each(|span| space.invalidate(*span));
    plan.vacated.iter().for_each(|span| space.vacate(*span));
    position.pass_many(plan.bytes, plan.events, plan.stops);
    processes.switch_to(plan.threads[plan.current].0);
    for &(id, last_stop) in &plan.threads {
        if let Some((index, event_number)) = last_stop {
            processes.note_stop(id, index, event_number);
        }
    }
    let mut source = OUTPUT.start;
    let runs = plan.outputs.chunk_by(|a, b| a.0 == b.0 && (!output.is_marked() || a.2 == b.2));
    for pieces in runs.filter(|_| output.is_shown()) {
        let (stream, _, event) = pieces[0];
        let length = pieces.iter().map(|(_, length, _)| length).sum();
        let mut bytes = vec![0; length];
        task.read(source, &mut bytes)?;
        output.repeat(Author { pid, event }, stream, &bytes);
        source = source + length as u64;
    }
    Ok(())
}

/// The kernel refused a change to the mappings.
fn refused(event: &Event, errno: u64) -> anyhow::Error {
    let error = io::Error::from_raw_os_error(errno as i32);
    match (event, errno as u32) {
        (Event::Map { range, .. }, ENOMEM | EPERM) if range.end().0 < 1 << 47 => anyhow!(
            "cannot map {} bytes at {} ({error}); replay with limits no lower than the recording's \
             (ulimit -v, vm.max_map_count, vm.overcommit_memory, vm.mmap_min_addr)",
            range.length,
            range.start
        ),
        _ => damaged(format_args!("{event:x?} fails: {error}")),
    }
}
