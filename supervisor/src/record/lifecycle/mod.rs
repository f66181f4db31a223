//! The beginnings and ends of threads and processes.

mod attach;
mod exec;
mod exit;
pub mod launch;
pub mod spawn;
