//! Single facts from a task's files under `/proc`.

use std::fs::File;
use std::io::{self, Read};

use super::Task;

impl Task {
    /// A numeric field of `stat`, counted from 1 as in proc(5).
    pub fn stat_field(self, number: usize) -> io::Result<u64> {
        self.stat_text(number)?.parse().map_err(|_| io::ErrorKind::InvalidData.into())
    }

    /// Whether it has died, whether or not that has been reported.
    pub fn is_zombie(self) -> bool {
        self.stat_text(3).map_or(true, |state| state == "Z" || state == "X")
    }

    pub fn private_resident_pages(self) -> io::Result<u64> {
        let statm = self.proc_text("statm")?;
        let field = |index| statm.split(' ').nth(index)?.parse::<u64>().ok();
        let (resident, shared) = field(1).zip(field(2)).ok_or(io::ErrorKind::InvalidData)?;
        Ok(resident.saturating_sub(shared))
    }

    /// Signal masks from `status`, such as `SigCgt`.
    pub fn status_masks<const N: usize>(self, names: [&str; N]) -> io::Result<[u64; N]> {
        let status = self.proc_text("status")?;
        let mut masks = [0; N];
        for (mask, name) in masks.iter_mut().zip(names) {
            *mask = u64::from_str_radix(last_word(&status, name)?, 16)
                .map_err(|_| io::ErrorKind::InvalidData)?;
        }
        Ok(masks)
    }

    pub fn has_capability(self, capability: u32) -> io::Result<bool> {
        Ok(self.status_masks(["CapEff"])?[0] & 1 << capability != 0)
    }

    /// `prlimit` would be refused once it has become another user.
    pub fn soft_limit(self, resource: u32) -> io::Result<u64> {
        const NAME_WIDTH: usize = 26;
        let limits = self.proc_text("limits")?;
        let row = limits.lines().nth(1 + resource as usize).and_then(|row| row.get(NAME_WIDTH..));
        let soft = row.and_then(|row| row.split_whitespace().next());
        Ok(soft.ok_or(io::ErrorKind::InvalidData)?.parse().unwrap_or(u64::MAX))
    }

    /// What `gettid` tells the task itself.
    pub fn tid_in_own_namespace(self) -> io::Result<u32> {
        let status = self.proc_text("status")?;
        Ok(last_word(&status, "NSpid")
            .ok()
            .and_then(|tid| tid.parse().ok())
            .unwrap_or(self.0 as u32))
    }

    /// The processes that this thread has made or inherited, oldest first.
    pub fn children(self) -> io::Result<Vec<Self>> {
        let list = self.proc_text(&format!("task/{}/children", self.0))?;
        Ok(list.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Self).collect())
    }

    fn stat_text(self, number: usize) -> io::Result<String> {
        let stat = self.proc_text(&format!("task/{}/stat", self.0))?;
        // The second field is the name, in brackets, which may hold anything.
        let (_, rest) = stat.rsplit_once(") ").ok_or(io::ErrorKind::InvalidData)?;
        Ok(rest.split_whitespace().nth(number - 3).ok_or(io::ErrorKind::InvalidData)?.into())
    }

    fn proc_text(self, name: &str) -> io::Result<String> {
        let mut bytes = Vec::with_capacity(4096);
        File::open(self.proc_path(name))?.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn last_word<'a>(status: &'a str, name: &str) -> io::Result<&'a str> {
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    line.and_then(|line| line.split_whitespace().next_back())
        .ok_or(io::ErrorKind::InvalidData.into())
}
