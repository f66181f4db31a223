//! Writes and reads trace directories. `docs/trace-format.md` describes their bytes.

mod chunks;
mod contents;
mod cpu;
mod cursor;
mod damage;
mod files;
mod objects;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use cpu::core_identity;
pub use cpu::this_cpu;
pub use cursor::{Cursor, Entry};
pub use damage::Damaged;
pub use objects::StoredObject;
pub use reader::{NotATrace, Trace};
pub use writer::TraceWriter;
