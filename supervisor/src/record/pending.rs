//! Operations that take time.
//!
//! No owner may block, as every tracee would wait with it. One that cannot finish at once returns a
//! [`Pending`]. The thread that needs the result stays in its stop, and all others go on.

use std::time::Instant;

/// The recorder polls this after every batch of stops, and at each tick of its clock.
pub struct Pending {
    is_done: Box<dyn FnMut() -> bool>,
    own_work: Option<&'static str>,
}

impl Pending {
    pub fn until(is_done: impl FnMut() -> bool + 'static) -> Self {
        Self { is_done: Box::new(is_done), own_work: None }
    }

    /// Marks it as the recorder's own work, such as "copying a file", so that the wait is a pause.
    pub fn for_own_work(self, work: &'static str) -> Self {
        Self { own_work: Some(work), ..self }
    }

    pub fn own_work(&self) -> Option<&'static str> {
        self.own_work
    }

    pub fn until_time(time: Instant) -> Self {
        Self::until(move || Instant::now() >= time)
    }

    pub fn is_done(&mut self) -> bool {
        (self.is_done)()
    }
}
