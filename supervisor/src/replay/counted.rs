//! Running the current thread under the counting executor, which is also how points are reached.
//!
//! The executor runs the program's original instructions in place of detours.

use anyhow::{Result, bail};
use rrpage::layout::ENTRY;
use trace_format::{Addr, Bytes, Event, Instruction, Point, Registers, Span};

use super::Replayer;
use super::host::KERNEL_SPACE;
use super::stops::Arrival;
use crate::executor::{Executor, Outcome, Reason, Request};
use crate::points::{self, PageHashes, Search, SearchError};

const SYSCALL_LENGTH: u64 = 2;

impl Replayer {
    /// Whether a thread that ran natively would run past this event.
    pub fn needs_executor(&mut self, event: &Event) -> Result<bool> {
        Ok(matches!(event, Event::Point(_)) || self.untrapped_cpuid(event)?.is_some())
    }

    /// The address of a `cpuid` that the recording's CPU trapped by itself. This one may be unable
    /// to, and the thread may have yet to write the instruction, so the executor is shown a trap.
    fn untrapped_cpuid(&mut self, event: &Event) -> Result<Option<Addr>> {
        let Event::Instruction { kind: Instruction::Cpuid, address, .. } = *event else {
            return Ok(None);
        };
        let mut first = [0];
        self.current()?.1.view().memory.peek(address, &mut first);
        Ok((first != [Instruction::CPUID_TRAP]).then_some(address))
    }

    /// Runs towards the next event, a stop, and leaves passing that to [`Self::arrive`]. The run
    /// ends with [`Reason::Probe`] at `goal`, or at the stop if that is a point.
    pub fn run_counted(&mut self, request: Request, goal: Option<&mut Search>) -> Result<Outcome> {
        let entry = self.peek()?;
        if let Some(Event::Point(point)) = entry.as_ref().map(|entry| entry.event())
            && self.state.search.is_none()
        {
            self.begin_search(point, 0)?;
        }
        let mut own_search = self.state.search.take();
        let outcome = self.execute(request, goal.or(own_search.as_mut()));
        self.state.search = own_search;
        outcome
    }

    /// For the next event, from `branches_passed` conditional branches after the thread's last stop.
    pub(super) fn begin_search(&mut self, mut point: Point, branches_passed: u64) -> Result<()> {
        point.registers.rip = self.current()?.1.patches.origin(point.registers.ip()).0;
        let hashes = std::mem::take(&mut self.state.page_hashes);
        let area = self.relayout.apply(point.extended.0);
        let mut search = Search::new(&Point { extended: Bytes(&area), ..point }, hashes);
        if let Some(branches) = self.state.branches.take() {
            self.current()?.1.parts()?.1.count_branches_from(branches_passed);
            search = search.by_count(branches);
        }
        self.state.search = Some(search);
        Ok(())
    }

    /// Runs the current thread with no regard to the trace.
    pub fn execute(&mut self, request: Request, search: Option<&mut Search>) -> Result<Outcome> {
        let cpuid = match self.peek() {
            Ok(Some(entry)) => self.untrapped_cpuid(&entry.event())?,
            _ => None,
        };
        let (thread, space) = self.current()?;
        thread.registers.rip = space.patches.origin(thread.registers.ip()).0;
        let (host, executor, patches) = space.parts()?;
        host.load(thread)?;
        let overlay = |address, bytes: &mut [u8]| {
            patches.hide_detours(address, bytes);
            cpuid.inspect(|cpuid| show_trap(*cpuid, address, bytes));
        };
        let forget_cpuid = |executor: &mut Executor| {
            cpuid.inspect(|&start| executor.invalidate(Span { start, length: 1 }));
        };
        forget_cpuid(executor);
        let request = Request { overlay: Some(&overlay), ..request };
        let (task, memory) = host.parts();
        let outcome = match search {
            Some(search) => search.run(executor, task, memory, request),
            None => executor.run(task, memory, request).map_err(SearchError::Io),
        };
        forget_cpuid(executor);
        host.save(thread)?;
        outcome.map_err(|error| match error {
            SearchError::NotFound(found) => {
                let expected = "the state in which the thread was interrupted".into();
                self.diverged(self.state.stops + 1, expected, found.to_string())
            }
            SearchError::Io(error) => error.into(),
        })
    }

    /// Checks and passes the stop that a counted run has come to.
    pub fn arrive(&mut self, reason: Reason) -> Result<()> {
        let Some(entry) = self.peek()? else { return Ok(()) };
        match reason {
            Reason::Probe => self.state.search = None,
            Reason::Fault(signal) => self.complete(&entry.event(), Arrival::Fault(signal))?,
            Reason::Syscall => {
                let Registers { rip, rcx, rax, .. } = &mut self.current()?.0.registers;
                if *rip == ENTRY.0 {
                    *rip = *rcx;
                } else if *rip < KERNEL_SPACE.0 {
                    *rip += SYSCALL_LENGTH;
                } else if let Event::Enter(call) = entry.event() {
                    // In the vsyscall page the address, which is checked, says which call it is.
                    *rax = call.number.into();
                }
                self.complete(&entry.event(), Arrival::Syscall)?;
            }
            _ => bail!("the executor stopped short of an event: {reason:?}"),
        }
        self.pass(&entry);
        Ok(())
    }

    /// Describes the present state, so that a re-run of the current thread can stop in it.
    pub fn name_state(&mut self) -> Result<Search> {
        let (thread, space) = self.current()?;
        thread.registers.rip = space.patches.origin(thread.registers.ip()).0;
        let host = space.view();
        host.load(thread)?;
        Ok(points::search_for_present(&host.stopped(), &host.memory)?)
    }

    pub(super) fn verify_checksum(&mut self) -> Result<()> {
        let hashes = self.state.page_hashes.clone();
        let host = self.current()?.1.view();
        points::verify_checksum(host.task(), &host.memory, &hashes).map_err(|pages| {
            self.diverged(self.state.stops, "the recorded memory".into(), pages.to_string())
        })?;
        self.state.page_hashes = PageHashes::default();
        Ok(())
    }
}

/// Puts a trap over the `cpuid` at `place`, if it is among the bytes that were read at `start`.
fn show_trap(place: Addr, start: Addr, bytes: &mut [u8]) {
    let offset = place.0.wrapping_sub(start.0) as usize;
    if let Some([first @ 0x0f] | [first @ 0x0f, 0xa2, ..]) = bytes.get_mut(offset..) {
        *first = Instruction::CPUID_TRAP;
    }
}
