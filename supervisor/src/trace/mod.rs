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
mod summary;
#[cfg(test)]
mod tests;
mod writer;
mod zone;

pub use cursor::{Cursor, Entry};
pub use damage::Damaged;
pub use files::{is_being_recorded, last_written};
pub use objects::StoredObject;
pub use packed::pack;
pub use reader::{NotATrace, Trace};
pub use removal::{discard, remove};
pub use summary::Summary;
pub use writer::{Settings, TraceWriter};
