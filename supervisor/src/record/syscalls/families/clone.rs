//! `fork`, `vfork`, `clone` and `clone3`. The child is adopted at a stop in the middle of the call.

use std::rc::Rc;

use trace_format::syscalls::Wait;

use crate::record::call::{Call, CloneRequest};
use crate::record::failure::Result;
use crate::record::lifecycle::Births;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

pub struct Spawn {
    births: Rc<Births>,
    request: Option<CloneRequest>,
}

impl Spawn {
    pub fn new(births: Rc<Births>) -> Self {
        Self { births, request: None }
    }
}

impl Family for Spawn {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        self.request = CloneRequest::read(turn.task(), call)?;
        let Some(request) = self.request else {
            // The kernel says which of its errors comes first, and can make no child from this.
            call.kernel_args[0] = 0;
            return Ok(Verdict::Run);
        };
        call.wait = Wait::Never;
        request.keep_traced(turn.task(), call)?;
        self.births.expect(&turn.thread(), request);
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<()> {
        self.births.expect_no_more(&turn.thread());
        Ok(self.request.iter().try_for_each(|request| request.restore(turn.task()))?)
    }
}
