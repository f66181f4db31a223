//! Hands runs of plain events to `rrpage`, which replays them with no ptrace stop.

use std::io;
use std::mem::offset_of;

use anyhow::{Result, anyhow};
use linux_raw_sys::errno::{ENOMEM, EPERM};
use rrpage::layout::{ENTRY, IMAGE};
use rrpage::replay::{CONTROL, Control, EVENTS, MAX_THREADS, OUTPUT, STACK, Slot, extended_area};
use trace_format::{Backing, Event, ObjectId, Registers, Span, Stream, ThreadId};
use zerocopy::{FromBytes, IntoBytes};

use super::channel::Channel;
use super::error::senseless;
use super::host::KERNEL_SPACE;
use super::observer::{self, Halt, Observer, Played};
use super::replayer::State;
use super::stops::{Arrival, leave_vsyscall};
use super::{Replayer, effects};
use crate::tracee::{ExtendedState, Stopped, Task, image};

/// A batch that is cut short was laid out for nothing, so sizes start here and double.
pub const SMALLEST: usize = 2 << 10;

/// Output appears when its batch ends, so a batch ends this long after some, in recorded time.
const OUTPUT_DELAY_NANOSECONDS: u64 = 50_000_000;

/// Whether playing an event takes a run of the task, and `rrpage` can do it.
pub fn starts_with(event: &Event) -> bool {
    match event {
        Event::Enter(call) => call.resume < KERNEL_SPACE,
        _ => changes_mappings(event),
    }
}

fn changes_mappings(event: &Event) -> bool {
    use Event::{Advise, Map, Protect, Remap, Unmap};
    matches!(event, Map { .. } | Unmap(_) | Protect { .. } | Advise { .. } | Remap { .. })
}

/// What some events at the cursor involve, and what they do to the supervisor's own state.
#[derive(Default)]
struct Plan {
    bytes: usize,
    events: u64,
    stops: u64,
    /// By slot, each with the index and the number of its last stop.
    threads: Vec<(ThreadId, Option<(u64, u64)>)>,
    current: usize,
    /// In the order in which they are mapped.
    objects: Vec<ObjectId>,
    remapped: Vec<Span>,
    vacated: Vec<Span>,
    /// Each with its length, and the event that wrote it.
    outputs: Vec<(Stream, usize, u64)>,
    output_length: u64,
    output_time: Option<u64>,
}

impl Plan {
    /// Takes as many of `events` as can be played together, stopping after `size` bytes.
    fn new(state: &State, events: &[u8], size: usize, observer: &dyn Observer) -> Self {
        let mut plan = Self { threads: vec![(state.current, None)], ..Self::default() };
        let mut rest = events;
        while plan.bytes < size
            && let Some(event) = Event::take(&mut rest)
            && (plan.events == 0 || observer.may_batch(state.index + plan.events, &event))
            && effects::is_allowed(&event)
            && plan.add(state, &event).is_some()
        {
            plan.bytes = events.len() - rest.len();
            plan.events += 1;
        }
        plan
    }

    #[inline(always)]
    fn add(&mut self, state: &State, event: &Event) -> Option<()> {
        match *event {
            Event::Switch(id) => self.current = self.slot(state, id)?,
            Event::Enter(_) if starts_with(event) => {
                self.stops += 1;
                self.threads[self.current].1 =
                    Some((state.index + self.events, state.stops + self.stops));
            }
            Event::Return(_) | Event::Write { .. } => {}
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
                let earlier = || Some(state.threads.get(&id)?.last_event);
                let event = last_stop.map(|(_, number)| number).or_else(earlier);
                self.outputs.push((stream, length as usize, event.unwrap_or(0)));
            }
            _ if changes_mappings(event) => {
                if let Event::Map { backing, .. } = *event
                    && let Backing::Private { object, .. } | Backing::Shared { object, .. } =
                        backing
                {
                    let is_ready = self.events == 0 || state.objects.contains(object);
                    (is_ready && self.objects.len() < Channel::CAPACITY).then_some(())?;
                    self.objects.push(object);
                }
                if let Event::Map { range, .. } | Event::Unmap(range) = *event {
                    self.vacated.push(range);
                }
                state.objects.expect(event);
                self.remapped.extend(effects::ranges(event).into_iter().flatten());
            }
            _ => return None,
        }
        Some(())
    }

    /// A batch keeps to one process, since a debugger's traps are for one.
    fn slot(&mut self, state: &State, id: ThreadId) -> Option<usize> {
        self.threads.iter().position(|(thread, _)| *thread == id).or_else(|| {
            let (first, thread) = (state.threads.get(&state.current)?, state.threads.get(&id)?);
            let fits = (thread.space, thread.process.id) == (first.space, first.process.id)
                && self.threads.len() < MAX_THREADS;
            fits.then(|| self.threads.push((id, None)))?;
            Some(self.threads.len() - 1)
        })
    }
}

impl Replayer {
    /// Plays a batch, whose first event is one that [`starts_with`] accepts.
    pub(super) fn play_batch(&mut self, observer: &mut dyn Observer) -> Result<Played> {
        let task = self.current()?.1.host()?.task();
        let mut cursor = self.state.cursor.clone();
        let events = cursor.rest_of_chunk()?;
        let events = &events[..events.len().min(EVENTS.length as usize)];
        let plan = Plan::new(&self.state, events, self.batch_size, observer);
        self.lay_out(&plan, &events[..plan.bytes])?;

        let (halt, registers) = run(self.current()?.1.host()?.parts().0, observer)?;
        let control = self.collect(&plan, &registers)?;
        let done = (control.done as usize).min(plan.bytes);
        if done == plan.bytes {
            self.batch_size = (2 * plan.bytes).max(self.batch_size);
            return self.commit(task, &plan).map(|()| Played::Events);
        }
        self.batch_size = SMALLEST;
        self.channel.clear();
        self.commit(task, &Plan::new(&self.state, events, done, observer))?;

        let entry = self.peek()?.expect("the batch held another event");
        let event = entry.event();
        match halt {
            Halt::Claimed => return Ok(Played::Claimed),
            _ if control.errno != 0 => return Err(refused(&event, control.errno)),
            Halt::Fault(info) if !IMAGE.contains(registers.ip()) => {
                self.complete(&event, Arrival::Fault(info.signal()))?;
            }
            Halt::Syscall if !IMAGE.contains(registers.ip()) => {
                self.current()?.0.registers.rax = registers.orig_rax;
                self.complete(&event, Arrival::Syscall)?;
            }
            // `rrpage` was interrupted, or it leaves this event to the supervisor.
            _ if event.is_stop() => {
                if self.run_to(&event, observer)? == Played::Claimed {
                    return Ok(Played::Claimed);
                }
            }
            _ if changes_mappings(&event) && control.length == 0 => return Ok(Played::Events),
            _ if changes_mappings(&event) => return Err(refused(&event, 0)),
            _ => self.apply(&event)?,
        }
        self.pass(&entry);
        Ok(Played::Events)
    }

    fn lay_out(&self, plan: &Plan, events: &[u8]) -> Result<()> {
        let task = self.state.spaces[&self.thread()?.space].view().stopped();
        for &id in &plan.objects {
            self.channel.send(self.state.objects.file(id, false)?)?;
        }
        let control = Control {
            entry: image::REPLAY_ARRIVE.0,
            length: events.len() as u64,
            threads: plan.threads.len() as u64,
            has_base_instructions: crate::sys::cpu::has_base_instructions().into(),
            ..Control::default()
        };
        let mut bytes = control.as_bytes().to_vec();
        for (slot, (id, _)) in plan.threads.iter().enumerate() {
            let thread = &self.state.threads[id];
            let rip = self.state.spaces[&thread.space].runnable(thread.registers.ip()).0;
            let registers = Registers { rip, ..thread.registers };
            bytes.extend(Slot { thread: id.0.into(), registers }.as_bytes());
            if slot == 0 {
                task.set_extended_state(&thread.extended)?;
            } else {
                task.write(extended_area(slot), thread.extended.area())?;
            }
        }
        task.write(CONTROL.start, &bytes)?;
        task.write(EVENTS.start, events)?;

        let Registers { cs, ss, fs_base, gs_base, .. } = self.thread()?.registers;
        let (rip, rsp) = (image::REPLAY_BATCH.0, STACK.end().0);
        let registers = Registers { rip, rsp, cs, ss, fs_base, gs_base, ..Registers::default() };
        Ok(task.set_registers(&registers.normalized())?)
    }

    /// Takes the threads back from a task that stopped with `registers`.
    fn collect(&mut self, plan: &Plan, registers: &Registers) -> Result<Control> {
        let task = self.state.spaces[&self.thread()?.space].view().stopped();
        let mut bytes = vec![0; size_of::<Control>() + plan.threads.len() * size_of::<Slot>()];
        task.read(CONTROL.start, &mut bytes)?;
        let (control, slots) = Control::read_from_prefix(&bytes).expect("it is long enough");
        let slots = slots.chunks(size_of::<Slot>()).flat_map(Slot::read_from_bytes);
        for (number, (slot, (id, _))) in slots.zip(&plan.threads).enumerate() {
            let thread = self.state.threads.get_mut(id).expect("the plan found it");
            thread.registers = slot.registers;
            if number as u64 != control.loaded {
                let mut area = thread.extended.area().to_vec();
                task.read(extended_area(number), &mut area)?;
                thread.extended = ExtendedState::from_xsave(area).into();
                continue;
            }
            thread.extended = task.extended_state()?.into();
            if IMAGE.contains(registers.ip()) {
                thread.registers.fs_base = registers.fs_base;
                thread.registers.gs_base = registers.gs_base;
            } else {
                thread.registers = registers.normalized();
            }
        }
        Ok(control)
    }

    /// Catches up with the events that `rrpage` has played.
    fn commit(&mut self, task: Task, plan: &Plan) -> Result<()> {
        let (_, space) = self.current()?;
        plan.remapped.iter().for_each(|span| space.invalidate(*span));
        plan.vacated.iter().for_each(|span| space.vacate(*span));
        let state = &mut self.state;
        state.cursor.skip(plan.bytes);
        state.index += plan.events;
        state.stops += plan.stops;
        state.current = plan.threads[plan.current].0;
        for (id, last_stop) in &plan.threads {
            if let (Some(thread), Some((index, number))) = (state.threads.get_mut(id), *last_stop) {
                (thread.last_stop, thread.last_event) = (Some(index), number);
            }
        }
        let mut source = OUTPUT.start;
        let is_marked = self.output_options.is_marked;
        let runs = plan.outputs.chunk_by(|a, b| a.0 == b.0 && (!is_marked || a.2 == b.2));
        for pieces in runs.filter(|_| self.echo) {
            let (stream, _, event) = pieces[0];
            let length = pieces.iter().map(|(_, length, _)| length).sum();
            let mut bytes = vec![0; length];
            task.read(source, &mut bytes)?;
            self.repeat_from(event, stream, &bytes);
            source = source + length as u64;
        }
        Ok(())
    }
}

/// Runs a batch that has been laid out, until it ends or a thread stops outside `rrpage`.
fn run(task: &mut Stopped, observer: &mut dyn Observer) -> Result<(Halt, Registers)> {
    loop {
        let (halt, mut registers) = observer::run(task, observer)?;
        match halt {
            Halt::Syscall if registers.ip() >= KERNEL_SPACE => leave_vsyscall(task, &registers)?,
            Halt::Syscall if registers.ip() != image::DOORBELL_RUNG => {
                // A site with no detour: this does what its stub would.
                (registers.rax, registers.rcx) = (registers.orig_rax, registers.rip);
                registers.rip = ENTRY.0;
                task.set_registers(&registers.normalized())?;
                continue;
            }
            Halt::InRrpage => {
                task.write(CONTROL.start + offset_of!(Control, length) as u64, &[0; 8])?;
                continue;
            }
            _ => {}
        }
        return Ok((halt, registers));
    }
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
        _ => senseless(format_args!("{event:x?} fails: {error}")),
    }
}
