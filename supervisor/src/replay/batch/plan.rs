//! Chooses the events of a batch.

use rrpage::replay::{MAX_THREADS, OUTPUT};
use trace_format::{Backing, Event, ObjectId, Span, Stream, ThreadId};

use super::time_stamps::Site;
use crate::replay::channel::Channel;
use crate::replay::effects;
use crate::replay::host::KERNEL_SPACE;
use crate::replay::objects::Objects;
use crate::replay::observer::Observer;
use crate::replay::processes::Processes;

/// Output appears only when its batch ends. So a batch that has output ends once this much recorded
/// time has passed.
const OUTPUT_DELAY_NANOSECONDS: u64 = 50_000_000;

/// Each event is compared with them all.
const MOST_TIME_STAMP_SITES: usize = 32;

/// Whether playing an event takes a run of the task, and `rrpage` can do it.
pub fn starts_with(event: &Event, processes: &Processes) -> bool {
    match event {
        Event::Enter(call) => call.resume < KERNEL_SPACE,
        Event::Instruction { .. } => site_of(event, processes).is_some(),
        _ => changes_mappings(event),
    }
}

fn site_of(event: &Event, processes: &Processes) -> Option<Site> {
    Site::of(event, processes.current().ok()?.1.patches())
}

pub fn changes_mappings(event: &Event) -> bool {
    use Event::{Advise, Map, Protect, Remap, Unmap};
    matches!(event, Map { .. } | Unmap(_) | Protect { .. } | Advise { .. } | Remap { .. })
}

/// The state from which a batch starts.
#[derive(Clone, Copy)]
pub struct Start<'a> {
    pub index: u64,
    pub event_number: u64,
    pub processes: &'a Processes,
    pub objects: &'a Objects,
}

/// What the events of a batch involve, and what they do to the supervisor's own state.
#[derive(Default)]
pub struct Plan {
    pub bytes: usize,
    pub events: u64,
    pub stops: u64,
    /// The thread in each slot, with the index and the event number of its last stop in the batch.
    pub threads: Vec<(ThreadId, Option<(u64, u64)>)>,
    pub current: usize,
    /// The objects to send, in the order in which they are mapped.
    pub objects: Vec<ObjectId>,
    /// Stores can now reach a file, and so any code that is mapped from it.
    pub exposes_file: bool,
    pub time_stamps: Vec<Site>,
    pub remapped: Vec<Span>,
    pub vacated: Vec<Span>,
    /// Each piece of output, with its length and the number of the event that wrote it.
    pub outputs: Vec<(Stream, usize, u64)>,
    output_length: u64,
    output_time: Option<u64>,
}

impl Plan {
    /// Takes as many of `events` as can be played together, stopping after `size` bytes.
    pub fn new(start: Start, events: &[u8], size: usize, observer: &dyn Observer) -> Self {
        let mut plan =
            Self { threads: vec![(start.processes.current_id(), None)], ..Self::default() };
        let mut rest = events;
        while plan.bytes < size
            && let Some(event) = Event::take(&mut rest)
            && (plan.events == 0 || observer.may_batch(start.index + plan.events, &event))
            && effects::is_allowed(&event)
            && plan.add(start, &event).is_some()
        {
            plan.bytes = events.len() - rest.len();
            plan.events += 1;
        }
        plan
    }

    #[inline(always)]
    fn add(&mut self, start: Start, event: &Event) -> Option<()> {
        match *event {
            Event::Switch(id) => self.current = self.slot(start, id)?,
            Event::Enter(_) if starts_with(event, start.processes) => self.add_stop(start),
            Event::Instruction { .. } => {
                if !self.time_stamps.iter().any(|site| site.is_for(event)) {
                    (self.time_stamps.len() < MOST_TIME_STAMP_SITES).then_some(())?;
                    self.time_stamps.push(site_of(event, start.processes)?);
                }
                self.add_stop(start);
            }
            Event::Return(_) | Event::Write { .. } | Event::Input { .. } | Event::Completion(_) => {
            }
            Event::Clock(now) if self.output_length > 0 => {
                let waited = now.saturating_sub(*self.output_time.get_or_insert(now));
                return (waited < OUTPUT_DELAY_NANOSECONDS).then_some(());
            }
            Event::Clock(_) => {}
            Event::Output { stream, length, .. }
                if length <= OUTPUT.length - self.output_length =>
            {
                self.output_length += length;
                let (id, last_stop) = self.threads[self.current];
                let earlier = || Some(start.processes.thread(id)?.last_event);
                let event = last_stop.map(|(_, number)| number).or_else(earlier);
                self.outputs.push((stream, length as usize, event.unwrap_or(0)));
            }
            _ if changes_mappings(event) => {
                if let Event::Map { backing, .. } = *event
                    && let Backing::Private { object, .. } | Backing::Shared { object, .. } =
                        backing
                {
                    let is_ready = self.events == 0 || start.objects.contains(object);
                    (is_ready && self.objects.len() < Channel::CAPACITY).then_some(())?;
                    self.objects.push(object);
                }
                if let Event::Map { range, .. } | Event::Unmap(range) = *event {
                    self.vacated.push(range);
                }
                self.exposes_file |= start.objects.expect(event);
                self.remapped.extend(effects::ranges(event).into_iter().flatten());
            }
            _ => return None,
        }
        Some(())
    }

    #[inline(always)]
    fn add_stop(&mut self, start: Start) {
        self.stops += 1;
        self.threads[self.current].1 =
            Some((start.index + self.events, start.event_number + self.stops));
    }

    /// A batch keeps to one process, since a debugger's traps apply to only one.
    fn slot(&mut self, start: Start, id: ThreadId) -> Option<usize> {
        self.threads.iter().position(|(thread, _)| *thread == id).or_else(|| {
            let (first, thread) = (start.processes.current().ok()?.0, start.processes.thread(id)?);
            let fits = (thread.space, thread.process.id) == (first.space, first.process.id)
                && self.threads.len() < MAX_THREADS;
            fits.then(|| self.threads.push((id, None)))?;
            Some(self.threads.len() - 1)
        })
    }
}
