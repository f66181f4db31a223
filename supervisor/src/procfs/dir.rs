//! Single facts from the files in `/proc/TID`.

use std::time::Duration;
use std::{fmt, fs, io};

use super::fields::{Fields, number, read_text};
use crate::faults;

/// The directory of the thread or process with this id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcDir(pub i32);

/// What `fdinfo` tells of a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FdInfo {
    pub position: u64,
    /// `O_*` bits.
    pub flags: u32,
}

impl ProcDir {
    /// This process's.
    pub fn own() -> Self {
        Self(std::process::id() as i32)
    }

    pub fn path(self, name: impl fmt::Display) -> String {
        format!("/proc/{}/{name}", self.0)
    }

    /// A numeric field of the thread's `stat`, counted from 1 as in proc(5).
    pub fn stat_field(self, field: usize) -> io::Result<u64> {
        number(stat_fields(&self.thread_text("stat")?, field).next(), 10)
    }

    /// Whether it has died, whether or not a wait has reported that.
    pub fn is_zombie(self) -> bool {
        const STATE: usize = 3;
        let stat = faults::uncounted(|| self.thread_text("stat")).unwrap_or_default();
        matches!(stat_fields(&stat, STATE).next(), None | Some("Z" | "X"))
    }

    /// What the whole process has used, in user mode and in the kernel.
    pub fn cpu_time(self) -> io::Result<Duration> {
        const UTIME: usize = 14;
        let stat = self.text("stat")?;
        let mut times = stat_fields(&stat, UTIME);
        let ticks = number(times.next(), 10)? + number(times.next(), 10)?;
        Ok(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
    }

    pub fn private_resident_pages(self) -> io::Result<u64> {
        let statm = self.text("statm")?;
        let field = |index| number(statm.split(' ').nth(index), 10);
        let (resident, shared) = (field(1)?, field(2)?);
        Ok(resident.saturating_sub(shared))
    }

    /// The bytes of files and of shared memory that it has touched, and that are still in memory.
    pub fn shared_resident_bytes(self) -> io::Result<u64> {
        Ok(number(self.text("statm")?.split(' ').nth(2), 10)? * trace_format::PAGE_SIZE)
    }

    pub fn peak_resident_bytes(self) -> io::Result<u64> {
        self.fields("status")?.bytes("VmHWM")
    }

    /// A size from `smaps_rollup`, such as `Pss_Anon`. The kernel walks the page tables for it.
    pub fn rollup_bytes(self, name: &str) -> io::Result<u64> {
        self.fields("smaps_rollup")?.bytes(name)
    }

    /// Signal or capability masks from `status`, such as `SigCgt`, all read at one moment.
    pub fn status_masks<const N: usize>(self, names: [&str; N]) -> io::Result<[u64; N]> {
        let (status, mut masks) = (self.fields("status")?, [0; N]);
        for (mask, name) in masks.iter_mut().zip(names) {
            *mask = status.number(name, 16)?;
        }
        Ok(masks)
    }

    /// The id of the thread's process.
    pub fn thread_group(self) -> io::Result<i32> {
        Ok(self.fields("status")?.number("Tgid", 10)? as i32)
    }

    /// The thread that traces it, or 0.
    pub fn tracer(self) -> io::Result<i32> {
        Ok(self.fields("status")?.number("TracerPid", 10)? as i32)
    }

    /// The numbers of its open descriptors.
    pub fn descriptors(self) -> io::Result<Vec<u32>> {
        self.numbers_in("fd")
    }

    /// The ids of its process's threads.
    pub fn threads(self) -> io::Result<Vec<u32>> {
        self.numbers_in("task")
    }

    fn numbers_in(self, directory: &str) -> io::Result<Vec<u32>> {
        let entries = fs::read_dir(self.path(directory))?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    /// What `gettid` tells the thread itself.
    pub fn tid_in_own_namespace(self) -> io::Result<u32> {
        let status = self.fields("status")?;
        // A kernel without pid namespaces has no such line.
        let innermost = status.words("NSpid").and_then(|mut ids| number(ids.next_back(), 10));
        Ok(innermost.map_or(self.0 as u32, |tid| tid as u32))
    }

    /// The soft limit and the hard one. Unlike `prlimit`, this still works once the process has become another user's.
    pub fn limits(self, resource: u32) -> io::Result<[u64; 2]> {
        const NAME_WIDTH: usize = 26;
        let limits = self.text("limits")?;
        let row = limits.lines().nth(1 + resource as usize).and_then(|row| row.get(NAME_WIDTH..));
        let mut values =
            row.unwrap_or_default().split_whitespace().map(|it| it.parse().unwrap_or(u64::MAX));
        Ok(values.next().zip(values.next()).ok_or(io::ErrorKind::InvalidData)?.into())
    }

    /// The processes that this thread has made or inherited, oldest first.
    pub fn children(self) -> io::Result<Vec<i32>> {
        let list = self.thread_text("children")?;
        Ok(list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect())
    }

    /// The thread's name.
    pub fn comm(self) -> io::Result<Vec<u8>> {
        let mut name = fs::read(self.path("comm"))?;
        name.pop_if(|last| *last == b'\n');
        Ok(name)
    }

    pub fn fd_info(self, fd: u32) -> io::Result<FdInfo> {
        let info = self.fields(format_args!("fdinfo/{fd}"))?;
        Ok(FdInfo { position: info.number("pos", 10)?, flags: info.number("flags", 8)? as u32 })
    }

    fn fields(self, name: impl fmt::Display) -> io::Result<Fields> {
        Fields::read(&self.path(name))
    }

    fn text(self, name: impl fmt::Display) -> io::Result<String> {
        read_text(&self.path(name))
    }

    /// A file that describes only this thread, where the one of that name above it would describe
    /// the whole process.
    fn thread_text(self, name: &str) -> io::Result<String> {
        self.text(format_args!("task/{}/{name}", self.0))
    }
}

/// The fields of `stat` from number `first` on, which is at least 3.
fn stat_fields(stat: &str, first: usize) -> impl Iterator<Item = &str> {
    // The second field is the name, in brackets, which may hold anything.
    let (_, rest) = stat.rsplit_once(") ").unwrap_or_default();
    rest.split_whitespace().skip(first - 3)
}
