//! Calls that need nothing but their row, and calls that are refused.

use std::rc::Rc;

use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

pub struct Plain(pub Rc<Journal>);

impl Family for Plain {
    fn after(&mut self, _: &mut Turn, call: &Call, result: i64) -> Result<()> {
        if call.row.is_guess() && result >= 0 {
            self.0.warn(format!(
                "ioctl {:#x} is unknown to Backspin; replay will diverge if it writes more than its number declares",
                call.args[1] as u32
            ));
        }
        Ok(())
    }
}

pub struct Refuse {
    pub errno: u32,
    pub reason: &'static str,
    pub quiet: bool,
    pub journal: Rc<Journal>,
}

impl Family for Refuse {
    fn before(&mut self, _: &mut Turn, call: &mut Call) -> Result<Verdict> {
        Ok(if self.quiet {
            Verdict::fail(self.errno)
        } else {
            refuse(&self.journal, call, self.errno, self.reason)
        })
    }
}

/// Fails a call that would work natively, and tells the user why.
pub fn refuse(journal: &Journal, call: &Call, errno: u32, reason: &str) -> Verdict {
    let (name, number) = (call.row.name(), call.number);
    journal.warn(format!("refused the program's {name} (syscall {number}): {reason}"));
    Verdict::fail(errno)
}
