//! CPUs: what this one has, what a program is shown, and whether a trace from another can run here.

mod features;
mod host;
mod shown;
mod xsave;

pub use features::{Level, lacking_here, names};
pub use host::{core_identity, cpuid, has_rdpid, has_xbegin, stores_the_same_bytes, this_cpu};
pub use shown::Shown;
pub use xsave::Relayout;
