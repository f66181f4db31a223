//! Logs changes to address spaces, and keeps all that is known about their contents in step.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE};
use rrpage::record::move_events;
use trace_format::{Addr, Backing, Bytes, Event, HLT, Span, ThreadId};

use super::copies::{Copies, Request};
use super::inquiries;
use super::object::Object;
use super::objects::Objects;
use super::outsiders::Outsiders;
use super::sites::Sites;
use super::stack::Stacks;
use super::views::{View, Views};
use crate::procfs::maps::{self, Mapping};
use crate::record::chaos::ChaosTraps;
use crate::record::failure::Result;
use crate::record::instructions::Instructions;
use crate::record::journal::Journal;
use crate::record::model::{
    AtRest, Continuation, Next, Owner, SlowPath, Space, SpaceId, Thread, Threads, Turn,
};
use crate::record::pending::Pending;
use crate::record::schedule::Groups;
use crate::record::table::Table;
use crate::rewrite::Hazards;
use crate::tracee::unfiltered;

/// How an object is mapped.
#[derive(Clone, Copy)]
pub struct Placement {
    pub range: Span,
    pub protection: u32,
    pub offset: u64,
    /// Stores through it, now or after an `mprotect`, reach the object.
    pub writes_through: bool,
}

pub struct AddressSpaces {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    groups: Rc<Groups>,
    instructions: Rc<Instructions>,
    chaos_traps: Rc<ChaosTraps>,
    objects: Rc<Objects>,
    copies: Copies,
    views: Rc<Views>,
    sites: Sites,
    stacks: Stacks,
    outsiders: Rc<Outsiders>,
    /// The mutable object that a thread has just mapped, and may not touch yet.
    newly_mapped: Table<ThreadId, Rc<Object>>,
    read_implies_exec: Table<ThreadId, ()>,
    locking: Table<SpaceId, ()>,
}

impl AddressSpaces {
    pub fn new(
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        groups: Rc<Groups>,
        instructions: Rc<Instructions>,
        chaos_traps: Rc<ChaosTraps>,
        objects: Objects,
    ) -> Self {
        let objects = Rc::new(objects);
        let views = Rc::new(Views::new(objects.clone()));
        let sites =
            Sites::new(threads.clone(), journal.clone(), views.clone(), chaos_traps.clone());
        let outsiders = Rc::new(Outsiders::new(journal.clone(), objects.clone(), views.clone()));
        let copies = Copies::new(journal.clone(), objects.clone(), outsiders.clone());
        let (stacks, newly_mapped) = (Stacks::new(journal.clone()), Table::default());
        Self {
            threads,
            journal,
            groups,
            instructions,
            chaos_traps,
            objects,
            copies,
            views,
            sites,
            stacks,
            outsiders,
            newly_mapped,
            read_implies_exec: Table::default(),
            locking: Table::default(),
        }
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn copies(&self) -> &Copies {
        &self.copies
    }

    pub fn views(&self) -> &Views {
        &self.views
    }

    pub fn sites(&self) -> &Sites {
        &self.sites
    }

    pub fn stacks(&self) -> &Stacks {
        &self.stacks
    }

    /// Logs an event that changes the address space.
    pub fn log(&self, thread: &Thread, change: &Event) -> io::Result<()> {
        self.journal.log(thread, change);
        if let Event::Unmap(range) | Event::Map { range, .. } = *change {
            self.forget_range(thread, range)?;
        }
        if let Event::Unmap(range) = *change {
            self.stacks.log_freed_room(thread, range)?;
        }
        Ok(())
    }

    pub fn log_zeros(&self, thread: &Thread, range: Span, protection: u32) -> io::Result<()> {
        self.log(thread, &Event::Map { range, protection, backing: Backing::Zeros })
    }

    /// For a call that may have unmapped some of `range` before it failed.
    pub fn log_holes(&self, thread: &Thread, range: Span) -> io::Result<()> {
        let holes = inquiries::holes(thread.task(), range)?;
        holes.into_iter().try_for_each(|hole| self.log(thread, &Event::Unmap(hole)))
    }

    /// Logs the protections that `range` has now.
    pub fn log_protections(&self, thread: &Thread, range: Span) -> io::Result<()> {
        for (range, protection) in inquiries::protections(thread.task(), range)? {
            self.note_protection(thread, protection);
            self.journal.log(thread, &Event::Protect { range, protection });
        }
        Ok(())
    }

    /// From now on, the kernel may add `PROT_EXEC` to what the thread and its children ask for.
    pub fn note_read_implies_exec(&self, thread: &Thread) {
        self.read_implies_exec.set(thread.id, ());
        thread.set_slow_path(SlowPath::ReadImpliesExec, true);
    }

    /// For a range whose protection has been logged as it was asked for.
    pub fn log_implied_exec(&self, thread: &Thread, range: Span) -> io::Result<()> {
        let is_implied = self.read_implies_exec.get(thread.id).is_some();
        if is_implied { self.log_protections(thread, range) } else { Ok(()) }
    }

    /// For a range that the kernel may have faulted in as if for writing. That copies the pages of a
    /// private view, which later changes to the file then miss.
    pub fn log_private_copies(&self, thread: &Thread, range: Span) -> io::Result<()> {
        if self.views.overlapping(&thread.space(), range).iter().any(|view| !view.writes_through) {
            let mappings = inquiries::mappings_in(thread.task(), range)?;
            self.log_copies_in(thread, &mappings)?;
        }
        Ok(())
    }

    /// The same, for a caller that knows the mappings.
    pub fn log_copies_in(&self, thread: &Thread, mappings: &[Mapping]) -> io::Result<()> {
        let copies = inquiries::private_copies(thread.task(), mappings)?;
        copies.iter().for_each(|copy| self.journal.log(thread, copy));
        Ok(())
    }

    pub fn note_locking(&self, thread: &Thread) {
        self.locking.set(thread.space().id, ());
    }

    /// Whether any mapping may be locked, and so be faulted in as soon as it is accessible.
    pub fn locks_memory(&self, thread: &Thread) -> bool {
        self.locking.get(thread.space().id).is_some()
    }

    /// For memory that may come to hold code which nobody has looked through.
    pub fn note_protection(&self, thread: &Thread, protection: u32) {
        if protection & PROT_EXEC != 0 {
            self.instructions.expect_generated_code(thread);
        }
    }

    /// For an object that the thread is about to change, and whose users are all in its group.
    pub fn note_change(&self, thread: &Thread, object: &Object) {
        if object.known_hazards().is_some() {
            self.threads
                .members(thread)
                .iter()
                .for_each(|it| self.threads.expect_unknown_time_stamps(it));
        }
    }

    /// Logs a view of an object that is not code from a file.
    pub fn log_view(
        &self,
        thread: &Thread,
        object: &Rc<Object>,
        placement: Placement,
    ) -> io::Result<()> {
        self.add_view(thread, object, placement, false)
    }

    /// `link` leads to the file, and `name` is what to call it if `link` does not say.
    pub fn log_file_view(
        &self,
        thread: &Thread,
        (link, name): (&Path, Option<&Path>),
        placement: Placement,
        private: bool,
    ) -> Result<()> {
        let Placement { range, protection, offset, writes_through } = placement;
        let (is_patched, is_writable) =
            (private && protection & PROT_EXEC != 0, protection & PROT_WRITE != 0);
        let part = offset..offset.saturating_add(range.length);
        let request = Request { link, name, part, is_shared: !private, writes_through };
        let object = self.copies.provide(thread, &request)?;
        self.add_view(thread, &object, placement, is_patched && !is_writable)?;
        if private && is_writable && object.known_hazards().is_some() {
            self.views.release_tail(&thread.space(), &object, range);
        }
        if !is_patched {
            return Ok(());
        }
        let hazards = object.hazards(link, self.instructions.cpu())?;
        if !hazards.is_complete || is_writable {
            self.instructions.expect_generated_code(thread);
        }
        if object.is_mutable() || !hazards.has_all_time_stamps(&request.part) {
            self.threads.expect_unknown_time_stamps(thread);
        }
        self.patch(thread, hazards, range, offset)?;
        if !is_writable {
            self.chaos_traps.set(thread, link, range, offset)?;
        }
        Ok(())
    }

    /// Looks through an object's file, to which `link` leads, for what has to be patched.
    pub(super) fn look_through(&self, object: &Object, link: &Path) -> io::Result<()> {
        object.hazards(link, self.instructions.cpu()).map(drop)
    }

    /// Logs a view of a file that a running process has, and leaves its code to [`Self::patch_again`].
    pub(super) fn log_found_view(
        &self,
        thread: &Thread,
        object: &Rc<Object>,
        placement: Placement,
        is_private: bool,
    ) -> io::Result<()> {
        let is_code = is_private && placement.protection & (PROT_EXEC | PROT_WRITE) == PROT_EXEC;
        if !(is_code && object.known_hazards().is_some_and(|it| it.is_complete)) {
            self.note_protection(thread, placement.protection);
        }
        self.add_view(thread, object, placement, is_code)?;
        // The first snapshot has all that stores through it can have changed.
        self.newly_mapped.remove(thread.id);
        Ok(())
    }

    /// For pages that show their file unpatched, as they do once they have been dropped.
    pub fn patch_again(&self, thread: &Thread, range: Span) -> io::Result<()> {
        for view in self.views.overlapping(&thread.space(), range) {
            if view.is_code
                && let Some((part, hazards)) =
                    view.range.intersection(range).zip(view.object.known_hazards())
            {
                self.patch(thread, hazards, part, view.over(part).offset)?;
            }
        }
        Ok(())
    }

    fn patch(
        &self,
        thread: &Thread,
        hazards: &Hazards,
        range: Span,
        offset: u64,
    ) -> io::Result<()> {
        let (space, mut patches) = (thread.space(), hazards.patches(range, offset));
        if !space.has_unknown_time_stamps() {
            patches.extend(hazards.time_stamp_patches(range, offset));
        }
        if thread.undo.process().predates_trace() {
            patches.extend(hazards.late_patches(range, offset));
            // Such code does the same with its patch as without, apart from what it leaves on the stack.
            patches.retain(|(address, bytes)| {
                let inside = Span::between(*address + 1, *address + bytes.len() as u64);
                bytes[0] == HLT || space.resting_places_in(inside).is_empty()
            });
        }
        if !patches.is_empty() {
            self.sites.note_patched(&space, range);
        }
        // The loader has dozens, which would take two calls each.
        patches.sort_by_key(|(address, _)| *address);
        for nearby in patches.chunk_by(|a, b| a.0.page_down() == b.0.page_down()) {
            let start = nearby[0].0;
            let end_of =
                |(address, bytes): &(Addr, Vec<u8>)| (*address - start) as usize + bytes.len();
            let length = nearby.iter().map(end_of).max().unwrap_or(0);
            let mut code = vec![0; length + 1];
            let readable = space.memory.peek(start, &mut code);
            for (address, bytes) in nearby {
                let at = (*address - start) as usize;
                if bytes[0] == HLT && at + 2 <= readable && code[at] != HLT {
                    thread.undo.traps().note(*address, [code[at], code[at + 1]]);
                } else if bytes[0] != HLT && unfiltered::is_chosen() {
                    thread.undo.traps().patches().note(&space.memory, *address, bytes);
                }
                code[at..at + bytes.len()].copy_from_slice(bytes);
            }
            space.memory.poke(start, &code[..length])?;
            for (address, bytes) in nearby {
                self.journal.log(thread, &Event::Poke { address: *address, bytes: Bytes(bytes) });
            }
        }
        Ok(())
    }

    /// Logs an `mremap`.
    pub fn log_move(
        &self,
        thread: &Rc<Thread>,
        from: Span,
        to: Span,
        keep_source: bool,
    ) -> io::Result<()> {
        // An old length of zero asks for a second view of shared memory.
        let source = Span { length: from.length.clamp(1, to.length), ..from };
        let moved = self.views.overlapping(&thread.space(), source);
        let _in_use: Vec<_> =
            moved.iter().map(|view| self.views.note_mapping(thread, view.object.clone())).collect();
        if let [view] = &moved[..]
            && from.length == 0
            && !view.writes_through
        {
            // It is private in replay.
            let (protection, offset) =
                (maps::at(thread.task(), to.start)?.protection, view.over(from).offset);
            let placement = Placement { range: to, protection, offset, writes_through: false };
            self.copies.complete(thread, &View { range: to, offset, ..view.clone() })?;
            return self.log_view(thread, &view.object, placement);
        }
        move_events(from, to, keep_source).for_each(|event| self.journal.log(thread, &event));
        if !keep_source {
            self.forget_range(thread, from)?;
        }
        self.forget_range(thread, to)?;
        for view in moved {
            let Some(part) = view.range.intersection(source) else { continue };
            let place = |address: Addr| to.start + (address - from.start);
            let end = if part.end() == source.end() { to.end() } else { place(part.end()) };
            let range = Span::between(place(part.start), end);
            let view = View { range, is_code: false, ..view.over(part) };
            self.copies.complete(thread, &view)?;
            if view.object.is_mutable() {
                self.newly_mapped.set(thread.id, view.object.clone());
            }
            self.views.add(&thread.space(), view);
        }
        self.stacks.log_freed_room(thread, from)?;
        if self.locks_memory(thread) { self.log_private_copies(thread, to) } else { Ok(()) }
    }

    /// Keeps a thread from running until the mutable object that it has just mapped is copied, and
    /// all who use that object are in one group. It waits alone for a file that it has let go of.
    pub fn admit(&self, turn: Turn<AtRest>) -> io::Result<ControlFlow<Next, Turn<AtRest>>> {
        let thread = turn.thread();
        if let Some((read, is_exposed)) = self.outsiders.take_pending(&thread) {
            let at_rest = if is_exposed { turn.keep() } else { turn.release() };
            return Ok(Break(Next::After(read, Continuation::AtRest(at_rest))));
        }
        let Some(object) = self.newly_mapped.get(thread.id).map(|it| it.clone()) else {
            return Ok(Continue(turn));
        };
        if let Some(copy) = object.pending_copy() {
            return Ok(Break(Next::After(copy, Continuation::AtRest(turn.keep()))));
        }
        let Some(group) = self.views.other_group_using(&thread, &object) else {
            self.newly_mapped.remove(thread.id);
            return Ok(Continue(turn));
        };
        Ok(Break(Next::WithBaton(Continuation::AtRest(self.groups.merge_into(turn, &group)))))
    }

    /// For a range that the thread is about to unmap or replace.
    pub fn release(&self, turn: &Turn, range: Span) -> io::Result<()> {
        self.outsiders.check(&turn.thread(), range, true)
    }

    /// For an address space that is about to go. `has_turn` says that the thread holds the baton, and
    /// that no thread of the space has run since its last event.
    pub fn release_all(&self, thread: &Thread, has_turn: bool) -> io::Result<()> {
        let everything = Span { start: Addr::NULL, length: u64::MAX };
        self.outsiders.check(thread, everything, has_turn)
    }

    /// What a dying thread has to wait for, since it has let go of its files.
    pub fn take_pending(&self, thread: &Thread) -> Option<Pending> {
        Some(self.outsiders.take_pending(thread)?.0)
    }

    fn add_view(
        &self,
        thread: &Thread,
        object: &Rc<Object>,
        placement: Placement,
        is_code: bool,
    ) -> io::Result<()> {
        let Placement { range, protection, offset, writes_through } = placement;
        // Natively, a private mapping too follows its file, until the program writes to the page.
        let backing = if writes_through {
            if !object.set_shared() {
                self.outsiders.warn_of_other_mappers(object);
            }
            self.views.make_mutable(object);
            thread.space().slot.maps_shared.store(true, Relaxed);
            Backing::Shared { object: object.id, offset }
        } else {
            Backing::Private { object: object.id, offset }
        };
        self.log(thread, &Event::Map { range, protection, backing })?;
        if object.is_mutable() {
            self.newly_mapped.set(thread.id, object.clone());
        }
        let view = View { range, object: object.clone(), offset, writes_through, is_code };
        self.views.add(&thread.space(), view);
        Ok(())
    }

    fn forget_range(&self, thread: &Thread, range: Span) -> io::Result<()> {
        let space = thread.space();
        self.views.remove(&space, range);
        self.sites.forget(&space, range);
        self.chaos_traps.forget(&space, range);
        thread.undo.traps().forget(range);
        space.forget_resting_places(range);
        Ok(())
    }
}

impl Owner for AddressSpaces {
    /// For the child of a fork. Replay's fork copies everything, so what the real one has dropped or
    /// wiped is logged.
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        if self.read_implies_exec.get(parent.id).is_some() {
            self.note_read_implies_exec(child);
        }
        if child.shares_space_with(parent) {
            return Ok(());
        }
        let (old, new) = (parent.space(), child.space());
        self.stacks.inherit(&old, &new);
        self.views.inherit(&old, &new);
        self.sites.inherit(&old, &new);
        self.chaos_traps.inherit(&old, &new);
        self.instructions.inherit(parent, child);
        if !old.slot.has_fork_advice.load(Relaxed) {
            return Ok(());
        }
        for (mapping, details) in maps::read_in_detail(parent.task())? {
            if is_replayed(&mapping) && details.has_flag("dc") {
                self.log(child, &Event::Unmap(mapping.range))?;
            } else if details.has_flag("wf") {
                self.log_zeros(child, mapping.range, mapping.protection)?;
            }
        }
        Ok(())
    }

    fn forget(&self, thread: &Thread) {
        self.newly_mapped.remove(thread.id);
        self.read_implies_exec.remove(thread.id);
        self.outsiders.forget(thread);
    }

    fn forget_space(&self, space: &Space) {
        self.locking.remove(space.id);
        self.views.forget_space(space);
        self.sites.forget_space(space);
        self.stacks.forget_space(space);
        self.chaos_traps.forget_space(space);
    }
}

/// Replay lacks the recorder's own memory, and the kernel's data for the vDSO.
pub fn is_replayed(mapping: &Mapping) -> bool {
    let is_kernels =
        mapping.name.to_str().is_some_and(|name| name.starts_with("[v") && name != "[vdso]");
    !is_kernels && !mapping.is_recorders()
}
