//! Snapshots: all that replay needs to start in mid-run.
//!
//! A snapshot is a list of ordinary events that build the state from nothing, so the replayer is its
//! loader, and whatever reads a trace can start at one. Only pages are kept apart, by content.
//!
//! Most of that state is known from the events alone, and an [`Outline`] keeps it. The rest, which is
//! registers and pages, comes from a [`Source`]: a recorded program, or a replayed one.

mod catalog;
mod keeper;
mod layout;
mod outline;
mod pages;
mod shelf;
mod source;
mod writer;

pub use catalog::Snapshot;
pub(super) use catalog::{Catalog, Listed};
pub(super) use keeper::Keeper;
pub use keeper::Urgency;
pub(super) use keeper::Usage;
pub use outline::Outline;
pub use pages::PageReader;
pub(super) use pages::PageWriter;
pub use shelf::Keep;
pub use source::{ChangedObject, Sink, Source, Target, ThreadState, View, Wanted};
pub(super) use writer::Draft;
