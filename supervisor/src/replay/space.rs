//! An address space, which can be copied for the price of one `fork`.

use std::rc::Rc;

use anyhow::Result;
use trace_format::{Addr, Span};

use super::host::Host;
use super::huge_pages::HugePages;
use super::patches::Patches;
use crate::executor::Executor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpaceId(pub u64);

/// Clones share a task until one of them is about to change, so a checkpoint costs nothing for the
/// processes that stand still.
#[derive(Clone)]
pub struct Space {
    host: Rc<Host>,
    executor: Executor,
    huge_pages: Rc<HugePages>,
    pub patches: Rc<Patches>,
}

impl Space {
    pub fn new(host: Host) -> Self {
        Self {
            host: host.into(),
            executor: Executor::default(),
            huge_pages: Rc::default(),
            patches: Rc::default(),
        }
    }

    /// The task, for looking only.
    pub fn view(&self) -> &Host {
        &self.host
    }

    /// A task that no clone shares.
    pub fn host(&mut self) -> Result<&mut Host> {
        if Rc::strong_count(&self.host) > 1 {
            self.host = self.host.fork()?.into();
        }
        Ok(Rc::get_mut(&mut self.host).expect("no clone shares it"))
    }

    /// Makes later copies cheaper, unless the task has stood still since the last.
    pub fn use_huge_pages(&mut self) {
        if let Some(host) = Rc::get_mut(&mut self.host) {
            // A kernel may lack the means, or huge pages. Nothing depends on them but speed.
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

    /// What a counted run needs.
    pub(super) fn parts(&mut self) -> Result<(&mut Host, &mut Executor, &Patches)> {
        self.host()?;
        Ok((
            Rc::get_mut(&mut self.host).expect("no clone shares it"),
            &mut self.executor,
            &self.patches,
        ))
    }

    /// See [`Patches::runnable`].
    pub(super) fn runnable(&self, address: Addr) -> Addr {
        self.patches.runnable(address, &self.host.memory)
    }

    /// See [`Patches::places_of`].
    pub fn places_of(&self, address: Addr) -> Vec<Addr> {
        self.patches.places_of(address, &self.host.memory)
    }
}
