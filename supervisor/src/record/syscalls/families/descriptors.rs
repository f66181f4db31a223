//! `close`, `dup` and their kin. The recorder follows the descriptors that lead to its stdout and stderr.

use std::rc::Rc;

use linux_raw_sys::general::CLONE_FILES;
use rrpage::record::Class;
use trace_format::syscalls::DescriptorCall;

use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::model::{Thread, Threads, Turn};
use crate::record::syscalls::family::{Family, Verdict};

const CLOSE_RANGE_UNSHARE: u64 = 2;
const CLOSE_RANGE_CLOEXEC: u64 = 4;

pub struct ChangeDescriptors(pub DescriptorCall, pub Rc<Threads>);

impl Family for ChangeDescriptors {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        // Another thread may get the same number before this call's end is dealt with.
        if self.0 == DescriptorCall::Close {
            turn.thread().descriptors().set(call.args[0] as u32, Class::Unknown);
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let (thread, [first, second, flags, ..]) = (&turn.thread(), call.args);
        if result < 0 && self.0 != DescriptorCall::Close {
            return Ok(());
        }
        match self.0 {
            DescriptorCall::Close => thread.descriptors().invalidate(first as u32),
            DescriptorCall::Duplicate | DescriptorCall::DuplicateOnto => {
                let class = match thread.descriptors().class(first as u32) {
                    Class::Plain => Class::Unknown,
                    class => class,
                };
                thread.descriptors().set(result as u32, class);
            }
            DescriptorCall::CloseRange => {
                self.unshare_if(thread, flags & CLOSE_RANGE_UNSHARE != 0)?;
                let is_closed = |fd: &u32| {
                    flags & CLOSE_RANGE_CLOEXEC == 0 && (first as u32..=second as u32).contains(fd)
                };
                let descriptors = thread.descriptors();
                descriptors
                    .known()
                    .map(|(fd, _)| fd)
                    .filter(is_closed)
                    .for_each(|fd| descriptors.set(fd, Class::Unknown));
            }
            DescriptorCall::Unshare => {
                self.unshare_if(thread, first & u64::from(CLONE_FILES) != 0)?
            }
        }
        Ok(())
    }
}

impl ChangeDescriptors {
    fn unshare_if(&self, thread: &Thread, unshares: bool) -> Result<()> {
        if unshares {
            let copy = self.1.copy_descriptors(thread, &thread.space())?;
            thread.relink(|links| links.descriptors = copy);
        }
        Ok(())
    }
}
