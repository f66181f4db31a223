//! An address space.
//!
//! The fast path maps and unmaps anonymous memory unseen, so there is no full picture here: only
//! what the slow path has mapped, which may have been unmapped since.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rrpage::layout::PRIVATE;
use rrpage::record as shared;
use trace_format::{Addr, Span};

use super::Slot;
use crate::points::{DirtyTracking, Namer};
use crate::record::chaos::Traps;
use crate::record::mapping::objects::Object;
use crate::record::syscall::{LargeScratch, Sites};
use crate::tracee::{Memory, Task, maps};

/// A mapping of an object.
#[derive(Clone)]
pub struct View {
    pub range: Span,
    pub object: Rc<Object>,
    /// Private, executable and not writable, and so safe to patch.
    pub is_code: bool,
}

/// What a fork inherits.
#[derive(Clone, Default)]
pub struct Layout {
    pub views: Vec<View>,
    pub sites: Sites,
    pub traps: Traps,
    pub large_scratch: LargeScratch,
    /// The part of the main stack's room to grow that replay has mapped.
    pub stack: Option<Span>,
    pub vdso: Option<Span>,
}

pub struct Space {
    pub slot: Slot<shared::Space>,
    pub memory: Memory,
    pub layout: RefCell<Layout>,
    pub namer: RefCell<Namer>,
    /// What naming a point has lately cost here.
    pub point_cost: Cell<Duration>,
    /// The one core that it may run on, if it may hold a `cpuid` that cannot be trapped.
    pub bound_core: Cell<Option<usize>>,
}

impl Space {
    pub fn new(
        slot: Slot<shared::Space>,
        task: Task,
        tracking: Option<DirtyTracking>,
    ) -> io::Result<Self> {
        slot.generates_code.store(false, Relaxed);
        slot.has_fork_advice.store(false, Relaxed);
        slot.maps_shared.store(false, Relaxed);
        Ok(Self {
            slot,
            memory: Memory::open(task)?,
            layout: RefCell::default(),
            namer: RefCell::new(Namer::new(tracking)),
            point_cost: Cell::default(),
            bound_core: Cell::default(),
        })
    }

    /// Makes this the record of a fork of `parent`.
    pub fn inherit(&self, parent: &Self) -> io::Result<()> {
        self.layout.replace(parent.layout.borrow().clone());
        self.slot.program_break.store(parent.slot.program_break.load(Relaxed), Relaxed);
        self.slot.has_fork_advice.store(parent.slot.has_fork_advice.load(Relaxed), Relaxed);
        self.slot.maps_shared.store(parent.slot.maps_shared.load(Relaxed), Relaxed);
        self.memory.poke(PRIVATE.start + 8, &self.slot_address().0.to_ne_bytes())
    }

    pub fn slot_address(&self) -> Addr {
        Addr(std::ptr::from_ref::<shared::Space>(&self.slot) as u64)
    }

    pub fn may_map(&self, object: &Rc<Object>) -> bool {
        self.layout.borrow().views.iter().any(|view| Rc::ptr_eq(&view.object, object))
    }

    pub fn may_share_memory(&self) -> bool {
        self.layout.borrow().views.iter().any(|view| view.object.is_mutable())
    }

    /// Adds a view, in place of whatever was mapped there.
    pub fn add_view(&self, new: View) {
        self.remove_views(new.range);
        self.layout.borrow_mut().views.push(new);
    }

    pub fn remove_views(&self, range: Span) {
        let layout = &mut *self.layout.borrow_mut();
        layout.sites.forget(range);
        layout.traps.forget(range);
        let covered: Vec<_> =
            layout.views.extract_if(.., |view| view.range.overlaps(range)).collect();
        for view in covered {
            let rest = [
                Span::between(view.range.start, range.start),
                Span::between(range.end(), view.range.end()),
            ];
            let rest = rest.into_iter().filter(|range| range.length != 0);
            layout.views.extend(rest.map(|range| View { range, ..view.clone() }));
        }
    }

    /// Drops the views that the fast path has unmapped. `task` is any live task of this space.
    pub fn prune_views(&self, task: Task) {
        // A task that is dying has no mappings to show, which says nothing about its siblings'.
        let Some(mappings) = maps::read(task).ok().filter(|all| !all.is_empty()) else { return };
        self.layout.borrow_mut().views.retain(|view| {
            let first = mappings.partition_point(|mapping| mapping.range.end() <= view.range.start);
            let mut there =
                mappings[first..].iter().take_while(|mapping| mapping.range.overlaps(view.range));
            there.any(|mapping| mapping.inode != 0 || mapping.shared)
        });
    }
}
