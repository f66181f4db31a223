//! What the recorder knows about the program.

mod group;
mod slots;
mod space;
mod thread;

pub use group::Group;
pub use slots::{Slot, Slots};
pub use space::{Space, View};
pub use thread::{Next, Process, State, Thread, UNMOVED};
