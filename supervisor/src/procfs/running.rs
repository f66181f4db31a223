//! What has to be known of a process that was running before the recorder came.

use std::{fs, io};

use super::dir::ProcDir;
use super::fields::{Fields, number, read_text};

/// When a thread was last on a core.
#[derive(Clone, Copy)]
pub struct LastRun {
    /// On the scheduler's clock for that core.
    pub nanoseconds: u64,
    /// How often it has gone to sleep.
    pub sleeps: u64,
}

impl ProcDir {
    /// The threads of its process that have not died, the leader first.
    pub fn living_threads(self) -> Vec<Self> {
        let entries = fs::read_dir(self.path("task")).into_iter().flatten().flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Self);
        all.filter(|thread| !thread.is_zombie()).collect()
    }

    /// The first word of a line of `status`, such as `State`.
    pub fn status_word(self, name: &str) -> io::Result<String> {
        Ok(Fields::read(&self.path("status"))?.words(name)?.next().unwrap_or_default().into())
    }

    /// The number and the arguments of the syscall in which the thread sleeps.
    pub fn blocking_call(self) -> Option<(u32, [u64; 6])> {
        let text = read_text(&self.path("syscall")).ok()?;
        let mut words = text.split_whitespace();
        let call = words.next()?.parse().ok()?;
        let args = words.take(6).map(|word| number(word.strip_prefix("0x"), 16).ok());
        Some((call, args.collect::<Option<Vec<_>>>()?.try_into().ok()?))
    }

    pub fn has_read_implies_exec(self) -> bool {
        const READ_IMPLIES_EXEC: u64 = 0x40_0000;
        let text = read_text(&self.path("personality")).unwrap_or_default();
        u64::from_str_radix(text.trim(), 16).is_ok_and(|flags| flags & READ_IMPLIES_EXEC != 0)
    }

    /// `None` where the kernel keeps no such file.
    pub fn last_run(self) -> Option<LastRun> {
        let text = read_text(&self.path("sched")).ok()?;
        let value = |name| {
            let line = text.lines().skip(1).find_map(|line| line.strip_prefix(name))?;
            // A time is in milliseconds, with six decimals.
            line.rsplit(' ').next()?.replace('.', "").parse().ok()
        };
        Some(LastRun {
            nanoseconds: value("se.exec_start")?,
            sleeps: value("nr_voluntary_switches")?,
        })
    }
}

/// Yama's setting, or zero on a kernel without Yama.
pub fn ptrace_scope() -> u32 {
    let text = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}
