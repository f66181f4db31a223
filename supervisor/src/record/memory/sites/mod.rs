//! Reroutes the sites of syscalls and of `rdtsc` through `rrpage`, and hot loops through a count of their
//! laps. It keeps the stubs that this takes, and the traps in loops that spin.

mod loops;
mod owner;
mod spin_traps;

pub use owner::Sites;
pub use spin_traps::Lap;
