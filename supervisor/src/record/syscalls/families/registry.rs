//! Makes the family for each handler, and gives it the owners that it needs.
#![deny(clippy::wildcard_enum_match_arm)]

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::errno::ENOSYS;
use rrpage::record::opened_path;
use trace_format::syscalls::{FileCall, Handler, MemoryCall, SignalCall, SlowCall};

use super::affinity::{GetAffinity, SetAffinity};
use super::attached;
use super::clone::Spawn;
use super::cores::{Open, ShownCores};
use super::credentials::SetCredentials;
use super::descriptors::ChangeDescriptors;
use super::ethtool::Ethtool;
use super::exec::Exec;
use super::exit::{Exit, SetTidAddress};
use super::file_change::{ChangeFile, ResizeFile};
use super::flush::Flush;
use super::futex_nodes::FutexNodes;
use super::limits::{AddressSpaceLimit, LockAll, SetLimit};
use super::mapped_file::MappedFile;
use super::mapping::{ChangeMappings, Populate, ReadImpliesExec};
use super::mmap::Mmap;
use super::output_copy::OutputCopy;
use super::pi_futex::{PiFutex, PiFutexes};
use super::plain::{EndTrace, PerfEventOpen, Plain, Refuse, Undescribed};
use super::ptrace::Ptrace;
use super::remote_write::RemoteWrite;
use super::ring::{UseRing, interface_of};
use super::seccomp::Seccomp;
use super::settings::{Dumpable, Faulting, SetName, SetSegmentBase, SetSubreaper, SetUserDispatch};
use super::shm::{Shmat, Shmdt};
use super::signal::{SetTimer, Sigaction, Sigprocmask, Sigreturn};
use super::wait::Wait;
use crate::record::call::Call;
use crate::record::completions::Completions;
use crate::record::journal::Journal;
use crate::record::lifecycle::{Births, Exits, LastCall};
use crate::record::memory::AddressSpaces;
use crate::record::model::{Thread, Threads};
use crate::record::options::Interface;
use crate::record::outputs::Outputs;
use crate::record::points::Points;
use crate::record::ptrace::Tracers;
use crate::record::schedule::Scheduler;
use crate::record::seccomp::Filters;
use crate::record::signals::Signals;
use crate::record::syscalls::family::Family;
use crate::record::twins::Twins;
use crate::tracee::unfiltered;

pub struct Families {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    twins: Rc<Twins>,
    points: Rc<Points>,
    scheduler: Rc<Scheduler>,
    signals: Rc<Signals>,
    spaces: Rc<AddressSpaces>,
    outputs: Rc<Outputs>,
    filters: Rc<Filters>,
    births: Rc<Births>,
    exits: Rc<Exits>,
    completions: Rc<Completions>,
    hidden: Vec<Interface>,
    tracers: Rc<Tracers>,
    pi_futexes: Rc<PiFutexes>,
    cores: Option<Rc<ShownCores>>,
}

impl Families {
    #[allow(clippy::too_many_arguments, reason = "it names each owner that some family needs")]
    pub fn new(
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        twins: Rc<Twins>,
        points: Rc<Points>,
        scheduler: Rc<Scheduler>,
        signals: Rc<Signals>,
        spaces: Rc<AddressSpaces>,
        outputs: Rc<Outputs>,
        filters: Rc<Filters>,
        births: Rc<Births>,
        exits: Rc<Exits>,
        tracers: Rc<Tracers>,
        completions: Rc<Completions>,
        cores: Option<ShownCores>,
        hidden: Vec<Interface>,
    ) -> Self {
        threads.slots().commons().shows_cores.store(cores.is_some(), Relaxed);
        let pi_futexes = Rc::new(PiFutexes::new(threads.clone(), journal.clone(), spaces.clone()));
        Self {
            threads,
            journal,
            twins,
            points,
            scheduler,
            signals,
            spaces,
            outputs,
            filters,
            births,
            exits,
            completions,
            hidden,
            tracers,
            pi_futexes,
            cores: cores.map(Rc::new),
        }
    }

    pub fn of(&self, call: &Call) -> Box<dyn Family> {
        if unfiltered::is_chosen()
            && let Some(family) = attached::family_of(call, &self.journal)
        {
            return family;
        }
        let (handler, cores) = (call.row.handler(), || self.cores.clone());
        if let (Handler::Plain, Some(cores), Some(path)) =
            (handler, cores(), opened_path(call.number))
        {
            return Box::new(Open(cores, path));
        }
        let (threads, journal) = (|| self.threads.clone(), || self.journal.clone());
        let (spaces, signals, exits) =
            (|| self.spaces.clone(), || self.signals.clone(), || self.exits.clone());
        if interface_of(call).is_some_and(|it| self.hidden.contains(&it)) {
            return Box::new(Refuse { errno: ENOSYS, reason: "", quiet: true, journal: journal() });
        }
        let completions = || self.completions.clone();
        let mapped = || MappedFile::new(journal(), spaces());
        let remote = || RemoteWrite::new(threads(), journal(), spaces());
        match handler {
            Handler::Plain | Handler::Wake | Handler::Slow(SlowCall::RestartSyscall) => {
                Box::new(Plain)
            }
            Handler::Wait4 => Box::new(Wait { journal: journal(), tracers: self.tracers.clone() }),
            Handler::EnterRing
            | Handler::SubmitAio
            | Handler::ReapAio
            | Handler::Slow(SlowCall::Ring) => {
                Box::new(UseRing::new(completions(), journal(), spaces(), self.outputs.clone()))
            }
            Handler::File(FileCall::Change { fd, change }) => {
                let (copy, outputs) =
                    (OutputCopy::new(journal(), self.outputs.clone()), self.outputs.clone());
                Box::new(ChangeFile::new(fd, change, mapped(), remote(), copy, outputs))
            }
            Handler::File(FileCall::Resize { directory, path }) => {
                Box::new(ResizeFile { directory, path, mapped: mapped() })
            }
            Handler::Descriptor(call) => Box::new(ChangeDescriptors(call, threads())),
            Handler::Memory(call) => {
                let change = ChangeMappings::new(call, journal(), spaces());
                if call == MemoryCall::Mmap {
                    Box::new(Mmap::new(change, journal(), spaces(), completions()))
                } else {
                    Box::new(change)
                }
            }
            Handler::Signal(SignalCall::Sigaction) => Box::new(Sigaction::default()),
            Handler::Signal(SignalCall::Sigprocmask) => Box::new(Sigprocmask),
            Handler::Signal(SignalCall::SetTimer(setting)) => {
                Box::new(SetTimer::new(setting, signals()))
            }
            Handler::Slow(SlowCall::Sigreturn) => Box::new(Sigreturn(signals())),
            Handler::Slow(SlowCall::Refuse { errno, reason, quiet }) => {
                Box::new(Refuse { errno, reason, quiet, journal: journal() })
            }
            Handler::Slow(SlowCall::EndTrace { reason }) => Box::new(EndTrace(reason)),
            Handler::Slow(SlowCall::PiFutex) => Box::new(PiFutex(self.pi_futexes.clone())),
            Handler::Slow(SlowCall::UserDispatch) => Box::new(SetUserDispatch),
            Handler::Slow(SlowCall::PerfEventOpen) => Box::new(PerfEventOpen),
            Handler::Slow(SlowCall::Ethtool) => {
                Box::new(Ethtool::new(journal(), Undescribed::new(self.points.clone())))
            }
            Handler::Slow(SlowCall::Shmat) => Box::new(Shmat(journal(), spaces())),
            Handler::Slow(SlowCall::Shmdt) => Box::new(Shmdt(spaces())),
            Handler::Slow(SlowCall::Clone) => Box::new(Spawn::new(self.births.clone())),
            Handler::Slow(SlowCall::Exec) => Box::new(Exec(exits())),
            Handler::Slow(SlowCall::Exit) => Box::new(Exit(LastCall::Exit, exits())),
            Handler::Slow(SlowCall::ExitGroup) => Box::new(Exit(LastCall::ExitGroup, exits())),
            Handler::Slow(SlowCall::SetTidAddress) => Box::new(SetTidAddress(exits())),
            Handler::Slow(SlowCall::SetSegmentBase) => Box::new(SetSegmentBase),
            Handler::Slow(SlowCall::SetName) => Box::new(SetName(journal())),
            Handler::Slow(SlowCall::SetCredentials) => {
                Box::new(SetCredentials(journal(), completions()))
            }
            Handler::Slow(SlowCall::SetSubreaper) => Box::new(SetSubreaper(self.twins.clone())),
            Handler::Slow(SlowCall::Dumpable) => Box::new(Dumpable),
            Handler::Slow(SlowCall::Faulting) => Box::new(Faulting(journal())),
            Handler::Slow(SlowCall::SetLimit) => Box::new(SetLimit(spaces())),
            Handler::Slow(SlowCall::AddressSpaceLimit) => {
                Box::new(AddressSpaceLimit::new(threads(), journal()))
            }
            Handler::Slow(SlowCall::LockAll) => Box::new(LockAll(spaces())),
            Handler::Slow(SlowCall::GetAffinity) => {
                Box::new(GetAffinity(threads(), journal(), cores()))
            }
            Handler::Slow(SlowCall::SetAffinity) => {
                Box::new(SetAffinity(threads(), self.scheduler.clone(), cores()))
            }
            Handler::Slow(SlowCall::Seccomp) => Box::new(Seccomp(self.filters.clone())),
            Handler::Slow(SlowCall::Ptrace) => Box::new(Ptrace {
                threads: threads(),
                journal: journal(),
                tracers: self.tracers.clone(),
                outside: Undescribed::new(self.points.clone()),
                lends_debug_registers: !self.points.counts_branches(),
            }),
            Handler::Slow(SlowCall::ProcessVmWritev) => Box::new(remote()),
            Handler::Slow(SlowCall::Undescribed) => Box::new(Undescribed::new(self.points.clone())),
            Handler::Slow(SlowCall::FutexNodes) => Box::new(FutexNodes(journal())),
            Handler::Slow(SlowCall::Flush) => Box::new(Flush::new(journal(), spaces())),
            Handler::Slow(SlowCall::Populate) => Box::new(Populate(spaces())),
            Handler::Slow(SlowCall::ReadImpliesExec) => Box::new(ReadImpliesExec(spaces())),
        }
    }

    pub fn completions(&self) -> &Completions {
        &self.completions
    }

    pub fn note_exec(&self, thread: &Thread) {
        self.pi_futexes.forget(thread);
    }

    pub fn forget(&self, thread: &Thread) {
        self.pi_futexes.forget(thread);
    }
}
