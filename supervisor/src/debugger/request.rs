//! Carries out one request to move, and leaves the process where a client can look at it.

use anyhow::Result;

use super::alarm::Interrupted;
use super::backward::backward;
use super::forward::forward;
use super::run::Run;
use super::stop::{Direction, Motion, Stop, StopReason};
use super::timeline::Moment;
use super::traps::Traps;
use super::{partway, travel};
use crate::replay::Divergence;

pub struct Request<'a> {
    pub direction: Direction,
    pub motion: Motion,
    pub traps: &'a Traps,
    /// Why the process stopped at the present moment, if that is known.
    pub last: Option<StopReason>,
    /// How many repetitions of the next instruction the client has been shown as done.
    pub repetitions: Option<u64>,
}

impl Request<'_> {
    /// Returns the stop, and how many repetitions of the next instruction are to be shown as done.
    pub fn carry_out(&self, run: &mut Run) -> Result<(Stop, Option<u64>)> {
        let Self { direction, motion, traps, last, .. } = *self;
        if let Some(done) = self.repetitions
            && let Some((reason, done)) = partway::resume(run, traps, (direction, motion), done)?
        {
            return Ok((run.stop(reason), done));
        }
        let result = match direction {
            Direction::Forward => forward(run, traps, motion, last),
            Direction::Backward => backward(run, traps, motion),
        };

        run.begin_tidying_up();
        let stop = match result {
            Ok(stop) => stop,
            Err(error) if error.is::<Interrupted>() => run.stop(StopReason::Interrupted),
            Err(error) if error.is::<Divergence>() => {
                let last_good = Moment::at(run.replayer().position().index());
                let _ = travel::go_to(run, last_good);
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        travel::leave_rrpage(run)?;
        let StopReason::Watchpoint(hit) = stop.reason else { return Ok((stop, None)) };
        let (reason, done) = partway::refine(run, traps, direction, hit)?;
        Ok((Stop { reason, ..stop }, done))
    }
}
