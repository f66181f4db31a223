//! The arguments of `wait4` and `waitid`, and what those write when they report on a tracee.

use std::io;

use linux_raw_sys::general::{
    __NR_wait4, CLD_DUMPED, CLD_EXITED, CLD_KILLED, CLD_TRAPPED, P_ALL, P_PGID, P_PID, WEXITED,
    rusage,
};
use trace_format::Addr;
use trace_format::syscalls::Args;
use zerocopy::IntoBytes;

use crate::tracee::{Signal, Task};

const GROUP_FIELD: usize = 5;

/// Either call's arguments, in `waitid`'s terms.
pub struct WaitRequest {
    kind: u32,
    id: i32,
    pub options: u32,
    is_wait4: bool,
    status: Addr,
    usage: Addr,
}

impl WaitRequest {
    pub fn of(number: u32, [first, second, third, fourth, fifth, _]: Args) -> Self {
        let is_wait4 = number == __NR_wait4;
        if !is_wait4 {
            let (kind, id, options) = (first as u32, second as i32, fourth as u32);
            return Self { kind, id, options, is_wait4, status: Addr(third), usage: Addr(fifth) };
        }
        let (kind, id) = match first as i32 {
            -1 => (P_ALL, 0),
            group @ ..=0 => (P_PGID, group.wrapping_neg()),
            pid => (P_PID, pid),
        };
        let options = third as u32 | WEXITED;
        Self { kind, id, options, is_wait4, status: Addr(second), usage: Addr(fourth) }
    }

    /// Whether it asks for the tracee that the caller knows as `tid`. A dead one has no `task`.
    pub fn wants(&self, caller: Task, tid: i32, task: Option<Task>) -> bool {
        let group_of = |task: Task| task.stat_field(GROUP_FIELD).ok();
        match self.kind {
            P_ALL => true,
            P_PID => tid == self.id,
            // A dead tracee's group can no longer be asked for.
            P_PGID => task.and_then(group_of).is_none_or(|group| {
                Some(group) == if self.id == 0 { group_of(caller) } else { Some(self.id as u64) }
            }),
            _ => false,
        }
    }

    /// Has `give` write the report of a `wait` status, and returns the call's result.
    pub fn answer(
        &self,
        tid: i32,
        status: i32,
        give: impl Fn(Addr, &[u8]) -> io::Result<()>,
    ) -> io::Result<i64> {
        let (code, detail) = match (status & 0x7f, status & 0x80) {
            (0x7f, _) => (CLD_TRAPPED, status >> 8),
            (0, _) => (CLD_EXITED, status >> 8),
            (signal, 0) => (CLD_KILLED, signal),
            (signal, _) => (CLD_DUMPED, signal),
        };
        let info = [Signal::SIGCHLD.0.into(), 0, code as i32, 0, tid, 0, detail];
        let report = if self.is_wait4 { status.as_bytes() } else { info.as_bytes() };
        for (address, bytes) in [(self.status, report), (self.usage, &[0; size_of::<rusage>()])] {
            if address != Addr::NULL {
                give(address, bytes)?;
            }
        }
        Ok(if self.is_wait4 { tid.into() } else { 0 })
    }
}
