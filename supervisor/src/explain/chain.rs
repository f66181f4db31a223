//! Follows a value back from writer to writer, and tells of those that a person would want to know.
//!
//! Moves between registers are no links, nor are a function's own spills and locals. A store and the
//! arithmetic that the same line did for it are one link.

use std::collections::HashMap;
use std::ops::ControlFlow;

use anyhow::Result;
use iced_x86::{Instruction, Mnemonic, Register};
use trace_format::{Addr, Event};

use super::abort;
use super::allocator::Allocator;
use super::code::spell;
use super::descriptors::{describe_input, go_to_sender};
use super::flow::{self, Flow, Write};
use super::heap::{Access, Passage};
use super::navigator::{Navigator, Spot};
use super::place::{Cell, Place};
use super::report::{Hex, Link, LinkKind, Source};
use super::survey::Called;
use super::writers::{self, Writer};

const MOST_WRITERS: usize = 5000;
const MOST_LINKS: usize = 100;
/// A counter has a writer for each lap of its loop, and the earlier ones say nothing new.
const MOST_LAPS: u32 = 3;
/// A test is followed through no more constants that earlier tests chose.
const MOST_TESTS: usize = 3;
/// Each takes several searches of the past to look into.
const MOST_PASSAGES: usize = 4;
/// Further above the stack pointer than this, `rbp` is no frame pointer.
const LARGEST_FRAME: u64 = 1 << 16;

pub struct Chain<'a> {
    allocator: &'a Allocator,
    tell: &'a mut dyn FnMut(Link),
    /// Where the value has been on the heap, as far as the chain has come.
    pub passages: Vec<Passage>,
    /// The moment of the last link.
    pub end: Option<Spot>,
    /// Whether this is the chain of one source of a computation, whose own sources are not followed.
    is_branch: bool,
    /// Whether the value is still the outcome of a test.
    is_outcome: bool,
    /// The latest link, to which the next writer may belong, and the frame of its call.
    pending: Option<(Link, Option<u64>)>,
    links: usize,
    laps: HashMap<u64, u32>,
    /// How the memory that is being followed was read.
    load: Load,
}

#[derive(Default)]
struct Load {
    is_local: bool,
    access: Option<Access>,
}

type Next = ControlFlow<(), Place>;

impl<'a> Chain<'a> {
    pub fn new(allocator: &'a Allocator, tell: &'a mut dyn FnMut(Link)) -> Self {
        Self {
            allocator,
            tell,
            passages: Vec::new(),
            end: None,
            is_branch: false,
            is_outcome: false,
            pending: None,
            links: 0,
            laps: HashMap::new(),
            load: Load::default(),
        }
    }

    /// `reader` is the thread's next instruction, if that is what uses the value. After an error, the
    /// links that were found have been told.
    pub fn follow(
        &mut self,
        nav: &mut Navigator,
        place: Place,
        reader: Option<&Instruction>,
    ) -> Result<()> {
        self.is_outcome = matches!(place.start, Cell::Flags(_));
        let outcome =
            self.note_load(nav, place, reader).and_then(|()| self.follow_writers(nav, place));
        self.flush();
        self.note_store(None);
        outcome
    }

    fn follow_writers(&mut self, nav: &mut Navigator, mut place: Place) -> Result<()> {
        for count in 0.. {
            let Some(value) = nav.read(place)? else {
                return self.end_with(
                    nav,
                    LinkKind::Lost,
                    place,
                    0,
                    format!("{place} cannot be read"),
                );
            };
            if count == MOST_WRITERS || self.links >= MOST_LINKS {
                let why =
                    format!("it has passed through {count} places, and the search stops there");
                return self.end_with(nav, LinkKind::Lost, place, value, why);
            }
            place = match writers::last(nav, self.allocator, place, value)? {
                Writer::Instruction(instruction, write) => {
                    let value = place.part_of(value, write.part);
                    match self.pass_instruction(nav, &instruction, write, value)? {
                        Next::Continue(source) => source,
                        Next::Break(()) => break,
                    }
                }
                Writer::Syscall(call, part) => {
                    match self.pass_syscall(nav, &call, part, place.part_of(value, part))? {
                        Next::Continue(source) => source,
                        Next::Break(()) => break,
                    }
                }
                Writer::Moved(place) => place,
                Writer::Allocator => {
                    return self.end_with(
                        nav,
                        LinkKind::Allocated,
                        place,
                        value,
                        "the allocator returned it".into(),
                    );
                }
                Writer::Nothing(why) => {
                    return self.end_with(nav, LinkKind::Initial, place, value, why);
                }
                Writer::Lost(why) => return self.end_with(nav, LinkKind::Lost, place, value, why),
            };
        }
        Ok(())
    }

    fn pass_instruction(
        &mut self,
        nav: &mut Navigator,
        instruction: &Instruction,
        write: Write,
        value: u64,
    ) -> Result<Next> {
        let Write { part, mut flow } = write;
        let is_store =
            part.span().is_some() && !(self.load.is_local && is_local(nav, instruction, part)?);
        if part.span().is_some() {
            let access = self.access(nav, part, Some(instruction))?;
            self.note_store(access);
        }
        self.is_outcome &= !is_store;
        if self.is_outcome && flow::is_conditional_move(instruction) {
            flow = Flow::Computed(vec![Place::new(Cell::Flags(instruction.rflags_read()), 1)]);
        }
        let link = |nav: &mut Navigator, kind, detail: Option<&str>| -> Result<Link> {
            let link = new_link(nav, kind, is_store.then_some(part), part.size, value)?;
            Ok(Link {
                instruction: Some(spell(instruction)),
                detail: detail.map(Into::into),
                ..link
            })
        };
        let last = match flow {
            Flow::Copy(source) => {
                if is_store {
                    let link = link(nav, LinkKind::Copied, None)?;
                    self.add(nav, link)?;
                }
                return self
                    .note_load(nav, source, Some(instruction))
                    .map(|()| Next::Continue(source));
            }
            Flow::Computed(sources) if let [source] = sources[..] => {
                let is_flag = |place: Place| matches!(place.start, Cell::Flags(_));
                let is_change =
                    !is_flag(part) && !is_flag(source) && nav.read(source)? != Some(value);
                let laps = self.laps.entry(instruction.ip()).or_default();
                *laps += u32::from(is_change);
                if *laps < MOST_LAPS {
                    if is_store || is_change && !self.is_outcome {
                        let link = link(nav, LinkKind::Adjusted, None)?;
                        self.add(nav, link)?;
                    }
                    return self
                        .note_load(nav, source, Some(instruction))
                        .map(|()| Next::Continue(source));
                }
                let why = "this instruction changed it again and again; its earlier changes are not followed";
                link(nav, LinkKind::Computed, Some(why))?
            }
            Flow::Computed(sources) => {
                let link = link(nav, LinkKind::Computed, None)?;
                self.add(nav, link)?;
                self.end = Some(nav.spot()?);
                return self.follow_sources(nav, instruction, &sources).map(Next::Break);
            }
            Flow::Constant if instruction.mnemonic() == Mnemonic::Call => {
                link(nav, LinkKind::Constant, Some("it is the address to which this call returns"))?
            }
            // A `match` or an `if` hands on the outcome of its own test as a constant.
            Flow::Constant if self.is_outcome && self.links < MOST_TESTS => {
                let (set, here) = (link(nav, LinkKind::Constant, None)?, nav.spot()?);
                if let Some(flags) = abort::step_back_to_test(nav)? {
                    let detail = Some(
                        "it is a constant; what follows is what the last test before it looked at"
                            .into(),
                    );
                    self.add(nav, Link { kind: LinkKind::Chosen, detail, ..set })?;
                    self.flush();
                    return Ok(Next::Continue(flags));
                }
                nav.return_to(&here)?;
                set
            }
            Flow::Constant => link(nav, LinkKind::Constant, None)?,
            Flow::StackAddress => {
                link(nav, LinkKind::Constant, Some("it is an address on the stack"))?
            }
            Flow::Input if instruction.mnemonic() == Mnemonic::Syscall => {
                let mut link = link(nav, LinkKind::Input, Some("it is the call's result"))?;
                if let Some(call) = next_call(nav)? {
                    link.site.event = call.mark.event;
                    link.input = Some(describe_input(nav, &call)?);
                }
                link
            }
            Flow::Input => link(nav, LinkKind::Input, Some("the processor supplied it"))?,
            Flow::Unknown => {
                link(nav, LinkKind::Lost, Some("values are not followed through this instruction"))?
            }
        };
        self.end = Some(nav.spot()?);
        self.add(nav, last).map(Next::Break)
    }

    fn pass_syscall(
        &mut self,
        nav: &mut Navigator,
        call: &Called,
        part: Place,
        value: u64,
    ) -> Result<Next> {
        let access = self.access(nav, part, None)?;
        self.note_store(access.map(|access| access.through_argument_of(call)));
        self.is_outcome = false;
        let mut link = new_link(nav, LinkKind::Input, Some(part), part.size, value)?;
        link.input = Some(describe_input(nav, call)?);
        self.end = Some(nav.spot()?);
        self.flush();
        let Some(sent) = go_to_sender(nav, call, part, value)? else {
            return self.add(nav, link).map(Next::Break);
        };
        self.add(nav, Link { kind: LinkKind::Copied, ..link })?;
        let link = new_link(nav, LinkKind::Copied, None, sent.size, value)?;
        self.flush();
        self.add(nav, Link { detail: Some("this call sent it".into()), ..link })?;
        self.flush();
        self.note_load(nav, sent, None).map(|()| Next::Continue(sent))
    }

    /// Gives the pending link the sources of its computation, each with a chain of its own.
    fn follow_sources(
        &mut self,
        nav: &mut Navigator,
        instruction: &Instruction,
        places: &[Place],
    ) -> Result<()> {
        let here = nav.spot()?;
        let mut sources = Vec::new();
        for place in places {
            let value = Hex(nav.read(*place)?.unwrap_or(0));
            sources.push(Source { place: place.to_string(), value, origin: Vec::new() });
        }
        let mut outcome = Ok(());
        for (source, place) in sources.iter_mut().zip(places).filter(|_| !self.is_branch) {
            let mut tell = |link| source.origin.push(link);
            let mut branch = Chain { is_branch: true, ..Chain::new(self.allocator, &mut tell) };
            branch.passages = std::mem::take(&mut self.passages);
            outcome =
                nav.return_to(&here).and_then(|()| branch.follow(nav, *place, Some(instruction)));
            self.passages = branch.passages;
            if outcome.is_err() {
                break;
            }
        }
        if let Some((link, _)) = &mut self.pending {
            link.sources = sources;
        }
        outcome
    }

    fn end_with(
        &mut self,
        nav: &mut Navigator,
        kind: LinkKind,
        place: Place,
        value: u64,
        why: String,
    ) -> Result<()> {
        self.flush();
        let link = new_link(nav, kind, Some(place), place.size, value)?;
        self.end = Some(nav.spot()?);
        self.add(nav, Link { detail: Some(why), ..link })
    }

    fn add(&mut self, nav: &mut Navigator, link: Link) -> Result<()> {
        let space = nav.space();
        let frame = nav.stack(&space, 1)?[0].frame;
        if let Some((pending, pending_frame)) = &mut self.pending
            && let (Some(later), Some(earlier)) =
                (pending.site.backtrace.first(), link.site.backtrace.first())
            && link.address.is_none()
            && (*pending_frame, pending.site.thread, &later.function)
                == (frame, link.site.thread, &earlier.function)
            && (later.line == earlier.line
                || link.kind == LinkKind::Constant && pending.kind == LinkKind::Copied)
            && link.kind != LinkKind::Input
        {
            (pending.kind, pending.instruction, pending.detail) =
                (link.kind, link.instruction, link.detail);
            return Ok(());
        }
        self.flush();
        (self.pending, self.links) = (Some((link, frame)), self.links + 1);
        Ok(())
    }

    fn flush(&mut self) {
        self.pending.take().into_iter().for_each(|(link, _)| (self.tell)(link));
    }

    fn note_load(
        &mut self,
        nav: &mut Navigator,
        source: Place,
        reader: Option<&Instruction>,
    ) -> Result<()> {
        if source.span().is_none() {
            return Ok(());
        }
        let is_local = reader.map_or(Ok(false), |reader| is_local(nav, reader, source))?;
        // The search for the store may be long, and the link before it has all that it will get.
        if !is_local {
            self.flush();
        }
        self.load = Load {
            is_local,
            access: if is_local { None } else { self.access(nav, source, reader)? },
        };
        Ok(())
    }

    fn note_store(&mut self, store: Option<Access>) {
        let load = std::mem::take(&mut self.load).access;
        self.passages.extend(load.map(|load| Passage { load, store }));
    }

    /// The thread's access to a place, if that may be on the heap.
    fn access(
        &self,
        nav: &mut Navigator,
        place: Place,
        by: Option<&Instruction>,
    ) -> Result<Option<Access>> {
        match place
            .span()
            .filter(|_| self.passages.len() < MOST_PASSAGES && !self.allocator.is_absent())
        {
            Some(span) => Access::if_on_heap(nav, span.start, by),
            None => Ok(None),
        }
    }
}

fn new_link(
    nav: &mut Navigator,
    kind: LinkKind,
    place: Option<Place>,
    size: usize,
    value: u64,
) -> Result<Link> {
    let address = place.and_then(Place::span).map(|span| span.start);
    Ok(Link {
        kind,
        address: address.map(|address| Hex(address.0)),
        symbol: address.and_then(|address| nav.space().variable_at(address)),
        size,
        value: Hex(value),
        instruction: None,
        detail: None,
        input: None,
        sources: Vec::new(),
        site: nav.site()?,
    })
}

/// Whether an instruction names some memory as a fixed slot of its own frame.
fn is_local(nav: &Navigator, instruction: &Instruction, place: Place) -> Result<bool> {
    let (Some(span), rsp) = (place.span(), Addr(nav.registers()?.rsp)) else { return Ok(false) };
    let is_implicit = instruction.is_stack_instruction() && span.start + 8 - rsp < 16
        || instruction.mnemonic() == Mnemonic::Leave;
    let is_slot = instruction.memory_index() == Register::None
        && match instruction.memory_base() {
            Register::RSP => true,
            Register::RBP => span.start + 128 - rsp < LARGEST_FRAME,
            _ => false,
        };
    Ok(is_implicit || is_slot)
}

/// The syscall that the thread is about to make.
fn next_call(nav: &mut Navigator) -> Result<Option<Called>> {
    let (now, thread, mut found) = (nav.debugger.event_index(), nav.thread, None);
    nav.walk(&mut |event, mark, call| {
        if mark.index <= now || mark.thread != thread || !matches!(event, Event::Enter(_)) {
            return ControlFlow::Continue(());
        }
        found = call.copied();
        ControlFlow::Break(())
    })?;
    Ok(found)
}
