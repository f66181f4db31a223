//! `setuid` and its kin. A process that gives up its privileges expects to keep only what it has chosen
//! to, so what it has read until then is erased from its log and its scratch space.

use std::rc::Rc;

use crate::record::call::Call;
use crate::record::completions::Completions;
use crate::record::failure::Result;
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::syscalls::family::Family;

pub struct SetCredentials(pub Rc<Journal>, pub Rc<Completions>);

impl Family for SetCredentials {
    /// Each thread makes the call for itself, and so wipes its own slot.
    fn after(&mut self, turn: &mut Turn, _: &Call, result: i64) -> Result<()> {
        if result >= 0 {
            let (thread, space) = (turn.thread(), turn.thread().space());
            self.0.recycle(turn);
            space.slot.wipe()?;
            thread.slot.wipe()?;
            space.large_scratch.wipe(turn)?;
            self.1.rings().trim(thread.task());
        }
        Ok(())
    }
}
