//! A process of the supervisor's own, which ends when it is dropped.

use super::signal::Signal;
use super::stopped::Waited;
use super::task::Task;

pub struct Child(pub Task);

impl Drop for Child {
    fn drop(&mut self) {
        // A task that has been reaped already must not be signalled: its id may be in use again.
        if matches!(self.0.poll(), Err(_) | Ok(Some(Waited::Dead(_)))) {
            return;
        }
        let _ = self.0.send(Signal::SIGKILL);
        while !matches!(self.0.wait(), Ok(Waited::Dead(_)) | Err(_)) {}
    }
}
