//! Runs generated code on a core that answers `cpuid` as the recording's did.

use anyhow::Result;
use rustix::process::Pid;
use rustix::thread::CpuSet;

use super::Replayer;
use crate::cpu::core_identity;
use crate::sys::affinity::pin;

impl Replayer {
    pub(super) fn bind_to_core(&mut self, recorded: usize, identity: u32) -> Result<()> {
        let mut cores = [recorded].into_iter().chain(0..CpuSet::MAX_CPU);
        let Some(core) = cores.find(|core| core_identity(*core) == Some(identity)) else {
            if !std::mem::replace(&mut self.warned_of_core, true) {
                eprintln!(
                    "backspin: warning: the program generated code, which may have run cpuid \
                     unrecorded, and no core here answers as core {recorded} did; if the replay \
                     diverges, replay on the machine that recorded it"
                );
            }
            return Ok(());
        };
        // Copies of the task, for forks and checkpoints, inherit this.
        pin(Pid::from_raw(self.current()?.1.host()?.task().0), core);
        // The supervisor and new processes follow it, for speed.
        pin(Pid::from_raw(self.blank.view().task().0), core);
        pin(None, core);
        self.core = core;
        Ok(())
    }
}
