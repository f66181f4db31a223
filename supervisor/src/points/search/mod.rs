//! Finding a point again. Only replay needs this half of `points`.

mod expected;
mod extrapolate;
mod present;
mod run;
mod target;
mod vectors;

pub use self::expected::{PageHashes, verify_checksum};
pub use self::present::search_for_present;
pub use self::run::{Search, SearchError};
pub use self::vectors::are_same_vectors;
