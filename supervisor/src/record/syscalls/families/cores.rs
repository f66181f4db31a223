//! `record --num-cores`: the CPUs that the program is shown in place of the real ones.
//!
//! Programs count them in their affinity, or in the kernel's list of those that are online, which
//! `sysconf` reads. Both are answered here. Where the program really runs does not change.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use rrpage::record::ONLINE_CPUS;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::thread::{CpuSet, sched_getaffinity};
use trace_format::Addr;

use crate::procfs::ProcDir;
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::files::FileId;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

pub struct ShownCores {
    real: CpuSet,
    shown: CpuSet,
    /// Stands in for [`ONLINE_CPUS`].
    list: File,
}

impl ShownCores {
    /// The first `count` that the program may use, and then as many others as it takes.
    pub fn new(count: usize) -> io::Result<Self> {
        let real = sched_getaffinity(None)?;
        let others = (0..CpuSet::MAX_CPU).filter(|core| !real.is_set(*core));
        let shown = set_of(cores_in(&real).chain(others).take(count));
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut list = File::from(memfd_create("backspin", flags)?);
        let cores: Vec<_> = cores_in(&shown).collect();
        let spell = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let runs: Vec<_> = cores.chunk_by(|a, b| a + 1 == *b).map(spell).collect();
        writeln!(list, "{}", runs.join(","))?;
        fcntl_add_seals(&list, SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
        Ok(Self { real, shown, list })
    }

    /// What is shown to a thread that really has this affinity.
    pub fn affinity(&self, own: &CpuSet) -> CpuSet {
        let common = set_of(cores_in(own).filter(|core| self.shown.is_set(*core)));
        if *own == self.real || common.count() == 0 { self.shown } else { common }
    }

    /// Whether the kernel would refuse this affinity only because the cores are not real.
    pub fn is_pretence(&self, asked: &CpuSet) -> bool {
        cores_in(asked).any(|core| self.shown.is_set(core))
            && !cores_in(asked).any(|core| self.real.is_set(core))
    }
}

pub fn cores_in(set: &CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core))
}

pub fn set_of(cores: impl Iterator<Item = usize>) -> CpuSet {
    let mut set = CpuSet::new();
    cores.for_each(|core| set.set(core));
    set
}

/// A call that opens the path at this position among its arguments.
pub struct Open(pub Rc<ShownCores>, pub usize);

impl Family for Open {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (Self(cores, position), thread) = (self, turn.thread());
        let mut path = [0; ONLINE_CPUS.len()];
        if refusable(turn.read(Addr(call.args[*position]), &mut path))?.is_err()
            || path != *ONLINE_CPUS
        {
            return Ok(Verdict::Run);
        }
        // A process with another user or root cannot reach the recorder's file, and gets the real one.
        let link = ProcDir::own().path(format_args!("fd/{}", cores.list.as_raw_fd()));
        let theirs = std::fs::metadata(turn.task().proc_path(format_args!("root{link}")));
        let ours = FileId::of(&cores.list.metadata()?);
        let (room, link) = (thread.slot.spare(), link + "\0");
        thread.space().memory.poke(room, link.as_bytes())?;
        if theirs.is_ok_and(|it| FileId::of(&it) == ours)
            && refusable(turn.inject(syscalls::Sysno::access, &[room.0, 0]))?.is_ok()
        {
            call.kernel_args[*position] = room.0;
        }
        Ok(Verdict::Run)
    }
}
