//! The receiving end of a queue, which another thread can empty while its owner is stuck on the disk.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

pub struct Inbox<T>(Arc<Mutex<Receiver<T>>>);

impl<T> Inbox<T> {
    pub fn new() -> (Sender<T>, Self) {
        let (sender, receiver) = mpsc::channel();
        (sender, Self(Arc::new(receiver.into())))
    }

    /// Waits for the next item, unless it is no longer wanted or none can come. Whoever empties the
    /// inbox has to make `is_wanted` false first.
    pub fn take(&self, is_wanted: impl FnOnce() -> bool) -> Option<T> {
        self.0.lock().ok().filter(|_| is_wanted())?.recv().ok()
    }

    /// It leaves alone an inbox whose owner is at it, since that one is not stuck.
    pub fn empty(&self, discard: impl FnMut(T)) {
        if let Ok(receiver) = self.0.try_lock() {
            receiver.try_iter().for_each(discard);
        }
    }
}

impl<T> Clone for Inbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
