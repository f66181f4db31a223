//! One address space: the task that holds it, the recorder's patches in it, and its executor.
//!
//! Clones share the task until one of them is about to change, and that one then takes a `fork` of
//! it. So a checkpoint costs nothing for a process that stands still.
//!
//! The executor keeps translations of the program's code, so whatever changes that code from outside
//! the program has to go through this type, which tells the executor.

use std::io;
use std::rc::Rc;

use anyhow::{Result, ensure};
use trace_format::{Addr, Bytes, Detour, Event, Instruction, Span};

use super::effects;
use super::error::damaged;
use super::host::HostTask;
use super::huge_pages::HugePages;
use super::patches::Patches;
use crate::executor::Executor;
use crate::rewrite::untrapped;

#[derive(Clone)]
pub struct AddressSpace {
    host: Rc<HostTask>,
    executor: Executor,
    huge_pages: Rc<HugePages>,
    patches: Rc<Patches>,
}

impl AddressSpace {
    pub(super) fn new(host: HostTask) -> Self {
        Self {
            host: host.into(),
            executor: Executor::default(),
            huge_pages: Rc::default(),
            patches: Rc::default(),
        }
    }

    /// The task, which clones may share. Its memory must stay as it is.
    pub fn host_to_read(&self) -> &HostTask {
        &self.host
    }

    /// A task that no clone shares.
    pub fn host_to_change(&mut self) -> Result<&mut HostTask> {
        Ok(self.parts()?.0)
    }

    /// What a counted run needs.
    pub(super) fn parts(&mut self) -> Result<(&mut HostTask, &mut Executor, &Patches)> {
        if Rc::strong_count(&self.host) > 1 {
            self.host = self.host.fork()?.into();
        }
        let host = Rc::get_mut(&mut self.host).expect("no clone shares it");
        Ok((host, &mut self.executor, &self.patches))
    }

    pub fn patches(&self) -> &Rc<Patches> {
        &self.patches
    }

    /// Plays a `Write`, which has only the program's own rights.
    pub(super) fn write(&mut self, address: Addr, bytes: &[u8]) -> Result<()> {
        let written = self.host_to_change()?.task().write(address, bytes);
        written.map_err(|error| unwritable(address, error))
    }

    /// Puts pages from a snapshot in place, whatever their protection.
    pub(super) fn fill(&mut self, start: Addr, bytes: &[u8]) -> Result<()> {
        effects::check_ranges(&Event::Poke { address: start, bytes: Bytes(bytes) })?;
        self.invalidate(Span { start, length: bytes.len() as u64 });
        let host = self.host_to_change()?;
        // The first way is faster, and has only the program's rights.
        let written = host.task().write(start, bytes).or_else(|_| host.memory().poke(start, bytes));
        written.map_err(|error| unwritable(start, error))
    }

    /// Plays a `Poke`. Where that makes an instruction such as `cpuid` trap, it is noted as a patch.
    pub(super) fn poke(&mut self, address: Addr, bytes: &[u8]) -> Result<()> {
        let mut present = [0];
        self.host_to_read().memory().peek(address, &mut present);
        self.change_code(address, bytes)?;
        let original = match *bytes {
            [Instruction::CPUID_TRAP] => Some(vec![0x0f, 0xa2]),
            [Instruction::CPUID_TRAP, 0x01, third] => Some(vec![0x0f, 0x01, third]),
            [Instruction::CPUID_TRAP, 0x31] if present[0] & 0xf0 != 0x70 => Some(vec![0x0f, 0x31]),
            [Instruction::CPUID_TRAP, second] => {
                Some(vec![untrapped(second).unwrap_or(present[0]), second])
            }
            _ => None,
        };
        if let Some(original) = original {
            Rc::make_mut(&mut self.patches).add_trap(address, original);
        }
        Ok(())
    }

    pub(super) fn add_detour(&mut self, detour: &Detour) -> Result<()> {
        let length = detour.jump.0.len();
        ensure!(
            length == detour.original.0.len() && length <= Patches::MAX_LENGTH,
            damaged(format_args!("the detour at {} has a bad length", detour.address))
        );
        self.change_code(detour.stub, detour.code.0)?;
        self.change_code(detour.address, detour.jump.0)?;
        Rc::make_mut(&mut self.patches).add_detour(detour);
        Ok(())
    }

    fn change_code(&mut self, start: Addr, bytes: &[u8]) -> Result<()> {
        self.invalidate(Span { start, length: bytes.len() as u64 });
        self.host_to_change()?.memory().poke(start, bytes).map_err(|error| unwritable(start, error))
    }

    /// Makes later copies cheaper, unless the task has stood still since the last.
    pub(super) fn use_huge_pages(&mut self) {
        if let Some(host) = Rc::get_mut(&mut self.host) {
            // The kernel may be too old for this, or out of huge pages. That costs only speed.
            let _ = Rc::make_mut(&mut self.huge_pages).collapse(host.parts().0);
        }
    }

    /// Notes that the code in `span` may have changed other than by the program's own stores.
    pub fn invalidate(&mut self, span: Span) {
        self.executor.invalidate(span);
    }

    /// Notes that what was mapped at `span` is gone.
    pub(super) fn vacate(&mut self, span: Span) {
        if self.patches.has_stub_in(span) {
            Rc::make_mut(&mut self.patches).forget_stubs_in(span);
        }
    }

    /// See [`Patches::runnable`].
    pub(super) fn runnable(&self, address: Addr) -> Addr {
        self.patches.runnable(address, self.host.memory())
    }

    /// See [`Patches::places_of`].
    pub fn places_of(&self, address: Addr) -> Vec<Addr> {
        self.patches.places_of(address, self.host.memory())
    }
}

fn unwritable(address: Addr, error: io::Error) -> anyhow::Error {
    damaged(format_args!("an event writes to {address}, which fails: {error}"))
}
