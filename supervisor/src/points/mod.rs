//! Names a moment between syscalls by its state or by a count of branches, and finds it again.
//!
//! Two moments that agree in all registers and all memory have the same future, so the first that
//! matches is as good as the one that was meant. `docs/points.md` has the details.

mod by_count;
mod dirty;
mod draft;
mod hashes;
mod name;
mod operands;
mod pages;
mod resident;
mod sample;
#[cfg(feature = "replay")]
mod search;
mod strings;
#[cfg(test)]
mod tests;
mod witnesses;

pub use by_count::{count_is_unique_at, name_by_count};
pub use dirty::{DirtyTracking, Unwritten, Written};
pub use draft::Draft;
pub use name::{Baseline, Namer, checksum};
pub use operands::{address_term, condition_holds};
pub use resident::writable_mappings;
pub use sample::sample;
#[cfg(feature = "replay")]
pub use search::{
    PageHashes, Search, SearchError, are_same_vectors, search_for_present, verify_checksum,
};
pub use strings::{LongString, repeated_at};
