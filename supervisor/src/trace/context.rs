//! What an event leaves unsaid: its number, its thread's ids, the call that it belongs to, its time.

use std::collections::HashMap;

use linux_raw_sys::general::CLOCK_REALTIME;
use syscalls::Sysno;
use trace_format::{Addr, Call, Event, ProcessId, ThreadId};

use super::Trace;

/// A reading of the wall clock that is further than this from the trace's own clock shows that the
/// wall clock was set, or that the machine was suspended.
const LARGEST_LAG: u64 = 2_000_000_000;

/// Follows a trace from its start. After [`Self::pass`], it describes the event that was passed.
pub struct Context {
    /// The number of the latest stop.
    pub stops: u64,
    pub thread: ThreadContext,
    /// The latest time that any thread has reached, in nanoseconds since 1970.
    pub latest: u64,
    id: ThreadId,
    others: HashMap<ThreadId, ThreadContext>,
    /// The wall-clock time at which the trace's own clock read zero.
    epoch: u64,
    has_exited: bool,
}

#[derive(Clone, Default)]
pub struct ThreadContext {
    /// `None` before the first program has started, and after the thread has gone.
    pub ids: Option<Ids>,
    /// The call that it is in, up to and including its `Return`, with that call's event number.
    pub call: Option<(Call, u64)>,
    /// In nanoseconds since 1970. It lags by up to 4 ms, unless the thread has just read the clock.
    pub time: u64,
    /// Whether `time` is one that the thread itself has read from the clock.
    pub has_read_time: bool,
    has_returned: bool,
}

#[derive(Clone, Copy)]
pub struct Ids {
    pub process: ProcessId,
    pub pid: i32,
    pub tid: i32,
}

impl Context {
    pub fn new(trace: &Trace) -> Self {
        let epoch = trace.header().started;
        let started = epoch.saturating_add(trace.start().map_or(0, |it| it.landmark.nanoseconds));
        Self {
            stops: trace.stops_before(),
            thread: ThreadContext { time: started, ..ThreadContext::default() },
            latest: started,
            id: ThreadId(1),
            others: HashMap::new(),
            epoch,
            has_exited: false,
        }
    }

    pub fn pass(&mut self, event: &Event) {
        if std::mem::take(&mut self.has_exited) {
            self.thread = ThreadContext { time: self.latest, ..ThreadContext::default() };
        }
        if std::mem::take(&mut self.thread.has_returned) || event.is_stop() {
            self.thread.call = None;
        }
        self.stops += u64::from(event.is_stop());
        match event {
            Event::Switch(id) => self.switch_to(*id),
            Event::Enter(call) => self.thread.call = Some((call.clone(), self.stops)),
            Event::Return(_) => self.thread.has_returned = true,
            Event::Clock(elapsed) => self.advance_to(self.epoch.saturating_add(*elapsed)),
            Event::Write { address, bytes } => {
                if let Some(reading) = self.reading(*address, bytes.0) {
                    self.take_reading(reading);
                }
            }
            Event::Exec(exec) => {
                self.thread.ids = Some(Ids { process: exec.process, pid: exec.pid, tid: exec.pid });
            }
            Event::Spawn(spawn) => {
                let ids = Some(Ids { process: spawn.process, pid: spawn.pid, tid: spawn.tid });
                let born = ThreadContext { ids, time: self.thread.time, ..Default::default() };
                self.others.insert(spawn.thread, born);
            }
            Event::ThreadPast(past) => {
                self.thread.ids = self.thread.ids.map(|ids| Ids { tid: past.tid, ..ids });
                self.thread.call = past.call.clone().zip(past.last_stop.map(|(_, number)| number));
            }
            Event::Exit { .. } => self.has_exited = true,
            _ => {}
        }
    }

    fn switch_to(&mut self, id: ThreadId) {
        if id != self.id {
            let unknown = ThreadContext { time: self.latest, ..ThreadContext::default() };
            let next = self.others.remove(&id).unwrap_or(unknown);
            let last = std::mem::replace(&mut self.thread, next);
            if last.ids.is_some() {
                self.others.insert(self.id, last);
            }
            self.id = id;
        }
    }

    fn advance_to(&mut self, time: u64) {
        if time > self.thread.time {
            (self.thread.time, self.thread.has_read_time) = (time, false);
        }
        self.latest = self.latest.max(time);
    }

    /// The time that the kernel has just written for the thread, if it asked for the wall clock.
    fn reading(&self, address: Addr, bytes: &[u8]) -> Option<u64> {
        let (call, _) = self.thread.call.as_ref()?;
        let unit = match (Sysno::new(call.number as usize)?, &call.args[..]) {
            (Sysno::clock_gettime, &[clock, to])
                if clock as u32 == CLOCK_REALTIME && to == address.0 =>
            {
                1
            }
            (Sysno::gettimeofday, &[to, _]) if to == address.0 => 1000,
            _ => return None,
        };
        let &[seconds, fraction] = bytes.as_chunks().0 else { return None };
        let whole = u64::from_le_bytes(seconds).checked_mul(1_000_000_000)?;
        whole.checked_add(u64::from_le_bytes(fraction).checked_mul(unit)?)
    }

    /// A program's own readings are exact, and are the times that its log lines bear. So one takes the
    /// place of a tick that has come between the reading and its event.
    fn take_reading(&mut self, reading: u64) {
        if reading.abs_diff(self.thread.time) > LARGEST_LAG {
            self.epoch = self.epoch.wrapping_add(reading.wrapping_sub(self.thread.time));
        }
        (self.thread.time, self.thread.has_read_time) = (reading, true);
        self.latest = self.latest.max(reading);
    }
}
