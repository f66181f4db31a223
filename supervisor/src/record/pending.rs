//! Operations that take time.
//!
//! No owner may block, as every tracee would wait with it. One that cannot finish at once returns a
//! [`Pending`]. The thread that needs the result stays in its stop, and all others go on.

use std::time::Instant;

/// The recorder polls this after every batch of stops, and at each tick of its clock.
pub struct Pending(Box<dyn FnMut() -> bool>);

impl Pending {
    pub fn until(is_done: impl FnMut() -> bool + 'static) -> Self {
        Self(Box::new(is_done))
    }

    pub fn until_time(time: Instant) -> Self {
        Self::until(move || Instant::now() >= time)
    }

    pub fn is_done(&mut self) -> bool {
        self.0()
    }
}
