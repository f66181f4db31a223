//! Resource limits and `mlockall`. The recorder's memory is kept out of the program's accounts.

use std::rc::Rc;

use linux_raw_sys::errno::{ENOMEM, EPERM};
use linux_raw_sys::general::{
    __NR_getrlimit, __NR_setrlimit, CAP_IPC_LOCK, MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT,
    MLOCK_ONFAULT, RLIMIT_MEMLOCK,
};
use rrpage::layout::IMAGE;
use rrpage::record::{Commons, SpaceSlot, ThreadSlot};
use rustix::process::{Resource, Rlimit, getrlimit};
use syscalls::Sysno;
use trace_format::{Addr, Span};
use zerocopy::IntoBytes;

use crate::procfs::maps;
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, is_replayed};
use crate::record::model::{Threads, Turn};
use crate::record::syscalls::family::{Family, Verdict};
use crate::tracee::unfiltered;

/// What a process with one thread maps for the recorder.
const OVERHEAD: u64 =
    IMAGE.length + (size_of::<Commons>() + size_of::<SpaceSlot>() + size_of::<ThreadSlot>()) as u64;

/// An `RLIMIT_AS` that the program sets is really [`OVERHEAD`] higher than the one that it sees. The
/// limits that it was started with cannot be raised, so those are shown as they are. So are all
/// limits after an attach, since they outlast the recording.
fn shift(limit: u64, by: fn(u64, u64) -> u64) -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::As);
    let inherited = [current, maximum, None].map(|it| it.unwrap_or(u64::MAX));
    if inherited.contains(&limit) || unfiltered::is_chosen() {
        limit
    } else {
        by(limit, OVERHEAD).min(limit.max(inherited[1]))
    }
}

/// A new limit may change how far the stack can grow.
pub struct SetLimit(pub Rc<AddressSpaces>);

impl Family for SetLimit {
    fn after(&mut self, turn: &mut Turn, _: &Call, result: i64) -> Result<()> {
        if result == 0 {
            self.0.stacks().log_new_limit(&turn.thread())?;
        }
        Ok(())
    }
}

pub struct AddressSpaceLimit {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    /// Where the kernel writes a recorded process's old limit.
    old: Option<Addr>,
}

impl AddressSpaceLimit {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>) -> Self {
        Self { threads, journal, old: None }
    }
}

impl Family for AddressSpaceLimit {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, pid) = (turn.thread(), call.args[0] as i32);
        let positions = if call.number == __NR_setrlimit {
            [Some(1), None]
        } else if call.number == __NR_getrlimit {
            [None, Some(1)]
        } else if pid == 0 || self.threads.known_as(&thread, pid)?.is_some() {
            [Some(2), Some(3)]
        } else {
            [None, None]
        };
        let [new, old] =
            positions.map(|position| position.filter(|position| call.args[*position] != 0));
        self.old = old.map(|old| Addr(call.args[old]));
        // The kernel will meet a bad pointer itself.
        if let Some(new) = new
            && let Ok(limits) = refusable(turn.read_value::<[u64; 2]>(Addr(call.args[new])))?
        {
            let copy = thread.slot.spare();
            turn.write(copy, limits.map(|limit| shift(limit, u64::saturating_add)).as_bytes())?;
            call.kernel_args[new] = copy.0;
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, _: &Call, result: i64) -> Result<()> {
        let Some(start) = self.old.filter(|_| result == 0) else { return Ok(()) };
        let limits =
            turn.read_value::<[u64; 2]>(start)?.map(|limit| shift(limit, u64::saturating_sub));
        turn.write(start, limits.as_bytes())?;
        Ok(self
            .journal
            .log_memory(&turn.thread(), Span { start, length: size_of_val(&limits) as u64 })?)
    }
}

/// Does `mlockall` for the program's own mappings, one by one.
pub struct LockAll(pub Rc<AddressSpaces>);

impl Family for LockAll {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (task, flags) = (turn.task(), call.args[0] as u32);
        self.0.note_locking(&turn.thread());
        if flags & MCL_CURRENT == 0 || flags & !(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) != 0 {
            return Ok(Verdict::Run);
        }
        let mappings: Vec<_> = maps::read(task)?.into_iter().filter(is_replayed).collect();
        let limit = task.soft_limit(RLIMIT_MEMLOCK)?;
        let total: u64 = mappings.iter().map(|mapping| mapping.range.length).sum();
        if total > limit && !task.has_capability(CAP_IPC_LOCK)? {
            return Ok(Verdict::fail(if limit == 0 { EPERM } else { ENOMEM }));
        }
        turn.inject(Sysno::munlockall, &[])?;
        let lazily = if flags & MCL_ONFAULT == 0 { 0 } else { MLOCK_ONFAULT };
        for maps::Mapping { range, .. } in mappings {
            // `mlockall` too passes over what it cannot bring into memory.
            refusable(turn.inject(Sysno::mlock2, &[range.start.0, range.length, lazily.into()]))?
                .ok();
            self.0.log_private_copies(&turn.thread(), range)?;
        }
        if flags & MCL_FUTURE != 0 {
            turn.inject(Sysno::mlockall, &[(flags & !MCL_CURRENT).into()])?;
        }
        Ok(Verdict::Return(0))
    }
}
