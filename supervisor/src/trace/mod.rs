//! Writes and reads traces. `docs/trace-format.md` describes their bytes.

pub mod census;
mod chunks;
mod contents;
mod cursor;
mod damage;
mod files;
mod objects;
mod packed;
mod reader;
mod removal;
#[cfg(test)]
mod tests;
mod writer;

pub use cursor::{Cursor, Entry};
pub use damage::Damaged;
pub use objects::StoredObject;
pub use packed::pack;
pub use reader::{NotATrace, Trace};
pub use removal::remove;
pub use writer::{Settings, TraceWriter};
