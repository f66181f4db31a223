//! `--chaos`: varies the schedule to bring races out.
//!
//! Threads get random priorities, and at a few *change points* the running one drops to the lowest
//! and sits out a delay (after Burckhardt et al., "A Randomized Scheduler with Probabilistic
//! Guarantees of Finding Bugs"). With no instruction count to draw those from, they are drawn from
//! [`traps`] at the program's accesses to shared memory, and in a large program from its [`calls`]
//! too. A kernel may hold up any thread at any instruction for any time, so each schedule is one
//! that it could have produced.
//!
//! Delays and traps are dear. So they are kept for threads that have [`company`], and the [`pace`]
//! spreads them over the run.

mod calls;
mod company;
mod pace;
mod temperament;
mod traps;

pub use calls::ChaosCalls;
pub use temperament::{Chaos, LOWEST_PRIORITY};
pub use traps::ChaosTraps;
