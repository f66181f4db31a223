//! Stopping a run for the user's Ctrl-C, or because it is time for a checkpoint.

use std::cell::{Cell, RefCell};
use std::io;
use std::time::{Duration, Instant};

use crate::sys::process;
use crate::tracee::{Signal, Task, Waited};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const TICK: Duration = Duration::from_millis(5);

/// Unwinds a run that the user has interrupted.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

pub struct Alarm<'a> {
    ask: RefCell<Option<&'a mut dyn FnMut() -> bool>>,
    asked: Cell<Instant>,
    interrupted: Cell<bool>,
    pub deadline: Cell<Option<Instant>>,
    /// The signal mask from before.
    mask: u64,
}

impl<'a> Alarm<'a> {
    pub fn new(ask: &'a mut dyn FnMut() -> bool) -> io::Result<Self> {
        // Each stop of a task sends this, which makes a wait with a timeout possible.
        let mask = process::block_signals(Signal::SIGCHLD.bit())?;
        let (ask, asked) = (RefCell::new(Some(ask)), Instant::now().into());
        Ok(Self { ask, asked, interrupted: false.into(), deadline: None.into(), mask })
    }

    pub fn is_interrupted(&self) -> bool {
        if !self.interrupted.get() && self.asked.get().elapsed() >= POLL_INTERVAL {
            self.asked.set(Instant::now());
            self.interrupted.set(self.ask.borrow_mut().as_mut().is_some_and(|ask| ask()));
        }
        self.interrupted.get()
    }

    pub fn ignore_user(&self) {
        self.ask.take();
        self.interrupted.set(false);
    }

    pub fn is_ringing(&self) -> bool {
        self.is_interrupted() || self.deadline.get().is_some_and(|time| time <= Instant::now())
    }

    /// Waits for a running task, and interrupts it when the alarm rings.
    pub fn wait(&self, task: Task) -> io::Result<Waited> {
        let began = Instant::now();
        loop {
            process::take_signal(Signal::SIGCHLD.bit(), TICK);
            if let Some(waited) = task.poll()? {
                return Ok(waited);
            }
            if began.elapsed() >= TICK && self.is_ringing() {
                task.interrupt()?;
                return task.wait();
            }
        }
    }
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        let _ = process::set_signal_mask(self.mask);
    }
}
