//! Waits for tasks, and can leave one of them a zombie.
//!
//! A traced process's parent learns of its death only once the tracer has reaped it, or has ended.
//! The task whose death is *held* is reported dead like any other, but is not reaped.

use std::cell::Cell;
use std::io;

use rustix::io::Errno;

use super::task::Task;
use crate::sys::process::{self, Look};

#[derive(Clone, Copy)]
enum Held {
    Nobody,
    Alive(i32),
    Dead(i32),
}

thread_local!(static HELD: Cell<Held> = const { Cell::new(Held::Nobody) });

impl Task {
    /// Keeps this task's death from its parent, until [`Self::release_death`] or the tracer's end.
    pub fn hold_death(self) {
        HELD.set(Held::Alive(self.0));
    }

    /// Whether a wait has reported its death, which its parent has yet to learn.
    pub fn is_death_held(self) -> bool {
        matches!(HELD.get(), Held::Dead(tid) if tid == self.0)
    }

    pub fn release_death(self) {
        if self.is_death_held() {
            HELD.set(Held::Nobody);
            let _ = process::wait(self.0, false);
        }
    }
}

/// As [`process::wait`]. A held death may hide other deaths from a wait for any task, though not
/// from a wait for the task itself.
pub fn wait(tid: i32, block: bool) -> io::Result<Option<(i32, i32)>> {
    let held = match HELD.get() {
        Held::Dead(held) if tid == held => return Err(Errno::CHILD.into()),
        Held::Alive(held) | Held::Dead(held) if tid == held || tid == -1 => held,
        _ => return process::wait(tid, block),
    };
    loop {
        let Some((found, status)) = process::look(tid, Look::Peek, block)? else { return Ok(None) };
        let is_stop = status & 0xff == 0x7f;
        let taken = if found != held {
            process::wait(found, false)
        } else if is_stop {
            process::look(held, Look::TakeStop, false)
        } else if Task(held).is_death_held() {
            return process::look(tid, Look::TakeStop, block);
        } else {
            HELD.set(Held::Dead(held));
            return Ok(Some((held, status)));
        };
        match taken {
            // It was killed in between.
            Ok(None) => {}
            Err(error) if Errno::from_io_error(&error) == Some(Errno::CHILD) => {}
            taken => return taken,
        }
    }
}
