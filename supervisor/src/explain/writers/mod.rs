//! Goes back to the last write to a place, and says what made it.

mod memory;
mod register;
mod shared;

use anyhow::Result;
use iced_x86::Instruction;
use trace_format::Addr;

pub use self::register::call_before;
use super::allocator::Allocator;
use super::flow::Write;
use super::navigator::Navigator;
use super::place::Place;
use super::survey::Called;

/// What wrote a place last. The navigator is at it.
pub enum Writer {
    /// The thread is about to run it.
    Instruction(Instruction, Write),
    /// The thread is about to return it from the allocator.
    Allocator,
    /// The kernel wrote this part of it, in a syscall that the thread has just entered.
    Syscall(Called, Place),
    /// The same bytes are here under another address, from which the search is to go on.
    Moved(Place),
    /// Nothing in the trace wrote it. The text says where it came from.
    Nothing(String),
    /// The text says why it cannot be known.
    Lost(String),
}

/// `value` is what the place holds now.
pub fn last(
    nav: &mut Navigator,
    allocator: &Allocator,
    place: Place,
    value: u64,
) -> Result<Writer> {
    match place.span() {
        Some(span) => Ok(match memory::last_writer(nav, span, value)? {
            Writer::Instruction(it, _) if allocator.result_at(Addr(it.ip())).is_some() => {
                Writer::Allocator
            }
            writer => writer,
        }),
        None => register::last_writer(nav, allocator, place, value),
    }
}

/// For a navigator that can go back no further.
fn older_than_trace(nav: &Navigator) -> String {
    let process = nav.census.processes.get(&nav.debugger.process());
    let began = process.map_or(0, |it| it.program_start(nav.debugger.event_index()));
    match nav.debugger.trace().start() {
        Some(start) if began < start.index => format!(
            "it is older than the trace, which starts in mid-run at event {}",
            start.stops() + 1
        ),
        _ => "it was already there at this program's first instruction in the trace".into(),
    }
}
