//! What `--stats` prints.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Default)]
pub struct Stats {
    pub(super) fast_calls: u64,
    pub(super) stops: u64,
    /// The stops that the main loop saw. The rest ended code that the supervisor injected.
    causes: BTreeMap<&'static str, u64>,
    pub(super) points: u64,
    pub(super) counted_points: u64,
    pub(super) trace_bytes: u64,
}

impl Stats {
    pub(super) fn count_stop(&mut self, cause: &'static str) {
        *self.causes.entry(cause).or_default() += 1;
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "fast syscalls: {}", self.fast_calls)?;
        writeln!(f, "ptrace stops: {}", self.stops)?;
        let mut causes: Vec<_> =
            self.causes.iter().map(|(cause, count)| (*cause, *count)).collect();
        causes.push(("set-up", self.stops.saturating_sub(self.causes.values().sum())));
        causes.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        for (cause, count) in causes {
            writeln!(f, "  {cause}: {count}")?;
        }
        writeln!(f, "points named by state: {}", self.points)?;
        writeln!(f, "points named by count: {}", self.counted_points)?;
        writeln!(f, "recorder's peak resident bytes: {}", peak_resident_bytes().unwrap_or(0))?;
        writeln!(f, "trace bytes: {}", self.trace_bytes)
    }
}

fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Some(kibibytes?.trim().parse::<u64>().ok()? << 10)
}
