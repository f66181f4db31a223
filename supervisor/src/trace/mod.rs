//! Writes and reads traces. `docs/trace-format.md` describes their bytes.

pub mod attachments;
mod backlog;
pub mod census;
mod chunks;
mod contents;
mod context;
mod cursor;
mod damage;
mod facts;
mod files;
mod inbox;
mod objects;
mod original;
mod packed;
mod packer;
mod parts;
mod reader;
mod reads;
mod relocation;
mod removal;
mod reserve;
mod sharing;
pub mod snapshots;
mod summary;
#[cfg(test)]
mod tests;
mod writer;
pub mod zone;

pub use backlog::Ticket;
pub use context::Context;
pub use cursor::{Cursor, Entry};
pub use damage::Damaged;
pub use facts::ProcessFacts;
pub use files::{is_being_recorded, last_written, open_regular, read_up_to};
pub use objects::StoredObject;
pub use original::SETTLED;
pub use packer::Packer;
pub use reader::{NotATrace, Trace};
pub use reads::Emit;
pub use relocation::relocate;
pub use removal::{discard, remove};
pub use sharing::{HUNTED, LATEST, RUN_PREFIX};
pub use summary::Summary;
pub use writer::{Settings, TraceWriter};
