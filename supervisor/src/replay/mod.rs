//! The replayer: runs the program's code again, and feeds it the trace's events.
//!
//! A thread runs only when the next event is one of its stops, so the trace is the schedule.

mod approach;
mod batch;
mod binding;
mod channel;
mod counted;
mod effects;
mod error;
mod fitness;
mod footprint;
mod host;
mod objects;
mod observer;
mod output;
mod patches;
mod replayer;
mod space;
mod stops;
#[cfg(test)]
mod tests;
mod threads;
mod watchdog;

use anyhow::Result;

use self::approach::LazyCounter;
pub use self::effects::ranges;
pub use self::error::Divergence;
pub use self::fitness::{UnfitCpu, check_cpu, check_layout};
pub use self::observer::{Observer, Played, Unobserved};
pub use self::output::OutputOptions;
pub use self::patches::Patches;
pub use self::replayer::{Replayer, Snapshot};
pub use self::space::Space;
pub use self::threads::{MAX_THREADS, Thread};
use self::watchdog::Watchdog;
use crate::counter;
use crate::progress::Progress;
use crate::trace::Trace;

/// Replays a whole trace with no debugger.
pub fn run(trace: &Trace, output_options: OutputOptions, may_use_counter: bool) -> Result<()> {
    let mut replayer = Replayer::new(trace)?;
    if may_use_counter {
        replayer.counter = LazyCounter::new(|| counter::find().ok());
    }
    let _pinned = replayer.pin();
    (replayer.echo, replayer.output_options) = (true, output_options);
    replayer.progress = Some(Progress::new("replaying"));
    let mut watchdog = Watchdog::default();
    while replayer.peek()?.is_some() {
        if replayer.play(&mut watchdog)? == Played::Claimed {
            watchdog.check(&mut replayer)?;
        }
        replayer.progress.iter().for_each(|progress| replayer.state.cursor.report_to(progress));
    }
    Ok(())
}
