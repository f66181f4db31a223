//! The mappings and the patches of one address space, as replay has them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use linux_raw_sys::general::{
    MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE,
};
use rangemap::RangeMap;
use trace_format::{Addr, Backing, Event, PAGE_SIZE, Span};

use crate::trace::Emit;

#[derive(Clone, Default)]
pub struct Layout {
    regions: RangeMap<u64, Region>,
    /// By the address of the program's own bytes that each one replaces.
    patches: BTreeMap<Addr, Patch>,
    /// For each stub, the address of its patch.
    stubs: BTreeMap<Addr, Addr>,
    /// The fields of its `BindToCore`.
    pub core: Option<(u32, u32)>,
}

/// Neighbours that one mapping could have made are equal, and so merge.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Region {
    protection: u32,
    /// Its offset is the one that address zero would have.
    backing: Backing,
    is_guard: bool,
}

#[derive(Clone)]
struct Patch {
    /// The encoded event that made it.
    event: Arc<[u8]>,
    stub: Option<Addr>,
}

impl Layout {
    pub fn map(&mut self, range: Span, protection: u32, backing: Backing) {
        let backing = shifted(backing, range.start.0.wrapping_neg());
        self.forget_patches(range);
        self.insert(numbers(range), Region { protection, backing, is_guard: false });
    }

    pub fn unmap(&mut self, range: Span) {
        self.forget_patches(range);
        if !numbers(range).is_empty() {
            self.regions.remove(numbers(range));
        }
    }

    pub fn protect(&mut self, range: Span, protection: u32) {
        self.change(range, &|region| Region { protection, ..region });
    }

    pub fn advise(&mut self, range: Span, advice: u32) {
        if [MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL].contains(&advice) {
            self.forget_patches(range);
        }
        if [MADV_GUARD_INSTALL, MADV_GUARD_REMOVE].contains(&advice) {
            self.change(range, &|it| Region { is_guard: advice == MADV_GUARD_INSTALL, ..it });
        }
    }

    pub fn remap(&mut self, from: Span, to: Span, keep_source: bool) {
        // An old length of zero asks for a second view of shared memory.
        let source = Span { length: from.length.max(PAGE_SIZE).min(to.length), ..from };
        let (moved, distance) = (self.within(source), to.start.0.wrapping_sub(from.start.0));
        if distance == 0 {
            self.unmap(Span::between(to.end(), from.end()));
        } else if keep_source {
            self.forget_patches(from);
            self.unmap(to);
        } else {
            self.unmap(from);
            self.unmap(to);
        }
        for (range, region) in moved {
            let backing = shifted(region.backing, distance.wrapping_neg());
            let [start, end] = [range.start, range.end].map(|it| it.wrapping_add(distance));
            self.insert(start..end, Region { backing, ..region });
            if range.end == source.end().0 {
                self.insert(end..to.end().0, Region { backing, is_guard: false, ..region });
            }
        }
    }

    /// Keeps an event that changes code, and that the replayer has to know of to hide it.
    pub fn patch(&mut self, address: Addr, stub: Option<Addr>, event: &Event) {
        let event = postcard::to_stdvec(event).expect("every event has an encoding").into();
        self.stubs.extend(stub.map(|stub| (stub, address)));
        self.patches.insert(address, Patch { event, stub });
    }

    /// The views of objects in `range`.
    pub fn views(&self, range: Span) -> impl Iterator<Item = (Span, Backing)> {
        let regions = self.within(range).into_iter();
        regions
            .filter(|(_, region)| region.backing != Backing::Zeros)
            .map(|(range, region)| (span(&range), shifted(region.backing, range.start)))
    }

    /// The ranges that may hold pages of the address space's own.
    pub fn private_ranges(&self) -> Vec<Span> {
        let is_private =
            |it: &Region| !it.is_guard && !matches!(it.backing, Backing::Shared { .. });
        self.regions.iter().filter(|(_, it)| is_private(it)).map(|(range, _)| span(range)).collect()
    }

    /// Whether the events of [`Self::describe`] leave this page zero.
    pub fn starts_as_zeros(&self, page: Addr) -> bool {
        let near = Addr(page.0.saturating_sub(PAGE_SIZE))..page + PAGE_SIZE;
        self.regions.get(&page.0).is_some_and(|region| region.backing == Backing::Zeros)
            && self.patches.range(near).next().is_none()
    }

    /// Emits the events that make it.
    pub fn describe(&self, emit: Emit) {
        for (numbers, &Region { protection, backing, is_guard }) in self.regions.iter() {
            let range = span(numbers);
            emit(&Event::Map { range, protection, backing: shifted(backing, numbers.start) });
            if is_guard {
                emit(&Event::Advise { range, advice: MADV_GUARD_INSTALL });
            }
        }
        for patch in self.patches.values() {
            Event::take(&mut &*patch.event).inspect(|event| emit(event));
        }
        if let Some((core, identity)) = self.core {
            emit(&Event::BindToCore { core, identity });
        }
    }

    fn within(&self, range: Span) -> Vec<(Range<u64>, Region)> {
        let Range { start, end } = numbers(range);
        let regions = self.regions.overlapping(start..end);
        regions.map(|(it, region)| (it.start.max(start)..it.end.min(end), *region)).collect()
    }

    fn change(&mut self, range: Span, change: &dyn Fn(Region) -> Region) {
        self.within(range).into_iter().for_each(|(part, old)| self.insert(part, change(old)));
    }

    fn insert(&mut self, range: Range<u64>, region: Region) {
        if !range.is_empty() {
            self.regions.insert(range, region);
        }
    }

    fn forget_patches(&mut self, range: Span) {
        self.patches.extract_if(range.start..range.end(), |_, _| true).for_each(drop);
        for (stub, address) in self.stubs.extract_if(range.start..range.end(), |_, _| true) {
            if self.patches.get(&address).is_some_and(|patch| patch.stub == Some(stub)) {
                self.patches.remove(&address);
            }
        }
    }
}

fn shifted(mut backing: Backing, distance: u64) -> Backing {
    if let Backing::Private { offset, .. } | Backing::Shared { offset, .. } = &mut backing {
        *offset = offset.wrapping_add(distance);
    }
    backing
}

fn numbers(span: Span) -> Range<u64> {
    span.start.0..span.end().0
}

fn span(numbers: &Range<u64>) -> Span {
    Span::between(Addr(numbers.start), Addr(numbers.end))
}
