//! What a thread has asked seccomp to enforce.

use std::rc::Rc;

use linux_raw_sys::ptrace::{
    AUDIT_ARCH_X86_64, SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_THREAD,
};
use rrpage::record::AllowedCalls;
use seccomp_filter::STRICT_CALLS;

use super::bpf::Program;

/// Threads inherit it, and keep it across `exec`.
#[derive(Clone, Default)]
pub struct Policy {
    pub(super) strict: bool,
    /// The oldest first.
    pub(super) filters: Vec<Rc<Program>>,
    /// The program has set `no_new_privs`. The real flag may be set for the recorder's filter.
    pub(super) no_new_privs: bool,
    /// One of its filters has a listener.
    pub(super) has_listener: bool,
    /// It had filters when it was attached to, which may not have been readable.
    pub(super) came_filtered: bool,
}

impl Policy {
    pub(super) fn is_empty(&self) -> bool {
        !self.strict && self.filters.is_empty()
    }

    /// As [`Program::run`]. The severest action wins, and of equals the newest.
    pub(super) fn verdict(&self, words: &[u32], read: &mut u32) -> Option<u32> {
        if self.strict {
            let allowed = STRICT_CALLS.contains(&words[0]);
            return Some(if allowed { SECCOMP_RET_ALLOW } else { SECCOMP_RET_KILL_THREAD });
        }
        let rank = |verdict: u32| (verdict & SECCOMP_RET_ACTION_FULL) as i32;
        self.filters.iter().rev().try_fold(SECCOMP_RET_ALLOW, |severest, filter| {
            let verdict = filter.run(words, read)?;
            Some(if rank(verdict) < rank(severest) { verdict } else { severest })
        })
    }

    /// Lets the fast path take only the calls that are allowed whatever their arguments and site.
    pub(super) fn publish(&self, allowed_calls: &AllowedCalls) {
        let verdict = |number| self.verdict(&[number, AUDIT_ARCH_X86_64], &mut 0);
        allowed_calls.reset(|number| verdict(number) != Some(SECCOMP_RET_ALLOW));
    }
}
