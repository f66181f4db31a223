//! Says why a recorded process failed, and where the value behind that came from.
//!
//! Everything that it reports it has seen in the replay, which it moves only through the [`Debugger`].
//! `docs/explain.md` describes the report and the searches.

mod abort;
mod allocator;
mod case;
mod chain;
mod code;
mod descriptors;
mod failure;
mod fault;
mod flow;
mod heap;
mod holders;
pub mod html;
mod locks;
mod navigator;
mod place;
pub mod report;
mod survey;
pub mod text;
mod writers;

use std::collections::BTreeMap;

use anyhow::Result;
use iced_x86::{Instruction, Register};
use trace_format::{Addr, ThreadId};

use self::allocator::Allocator;
use self::case::{Case, Ending};
use self::chain::Chain;
use self::fault::{Culprit, Fault};
use self::heap::{Access, Heap, Passage};
use self::navigator::{DEEPEST_STACK, Navigator, Spot};
pub use self::place::Place;
use self::report::{BadValue, Block, FailureKind, Finding, Hex, Role};
use crate::debugger::{Debugger, Options};
use crate::trace::Trace;

/// No program has memory below this, so a pointer there never led into a block.
const LOWEST_HEAP: Addr = Addr(1 << 16);

type Tell<'a> = &'a mut dyn FnMut(Finding);

/// Tells of the trace's failure, or of nothing if it has none. `process` is an id or a program's name.
/// It polls `interrupted` throughout, and then fails with [`crate::debugger::Interrupted`].
pub fn explain(
    trace: &Trace,
    process: Option<&str>,
    interrupted: &mut dyn FnMut() -> bool,
    tell: Tell,
) -> Result<()> {
    Debugger::new(trace, &Options::default())?.unobserved(|debugger| {
        let nav = &mut Navigator::new(debugger, interrupted)?;
        if let Some(case) = case::choose(&nav.survey, &nav.census, process)? {
            explain_case(nav, case, tell)?;
        }
        nav.survey.damage.take().map_or(Ok(()), Err)
    })
}

/// Tells where the value in a place came from. It leaves the debugger at the chain's last link, and
/// returns the thread that made it. After an error, the debugger may be anywhere.
pub fn origin(
    debugger: &mut Debugger,
    thread: ThreadId,
    place: Place,
    interrupted: &mut dyn FnMut() -> bool,
    tell: Tell,
) -> Result<ThreadId> {
    debugger.unobserved(|debugger| {
        let nav = &mut Navigator::new(debugger, interrupted)?;
        nav.thread = thread;
        let allocator = Allocator::find(nav);
        let suspect = Suspect { role: Role::Asked, place, reader: None };
        let (end, _) = follow(nav, &allocator, &suspect, tell)?;
        end.map_or(Ok(()), |end| nav.return_to(&end))?;
        Ok(nav.thread)
    })
}

fn explain_case(nav: &mut Navigator, case: Case, tell: Tell) -> Result<()> {
    let (failure, fault) = failure::examine(nav, case.ending)?;
    let kind = failure.kind;
    tell(Finding::Failure(failure));
    match case.ending {
        Ending::Killed(mark, _) => {
            explain_hang(nav, [mark].into_iter().chain(case.also_killed), tell)
        }
        _ if kind == FailureKind::Exit => Ok(()),
        _ => explain_crash(nav, fault, tell),
    }
}

fn explain_hang(
    nav: &mut Navigator,
    ends: impl Iterator<Item = survey::Mark>,
    tell: Tell,
) -> Result<()> {
    let mut blocked_by = BTreeMap::new();
    for end in ends {
        locks::examine(nav, end, &mut |wait| {
            blocked_by.extend(wait.blocked_by.map(|other| (wait.site.thread, other)));
            tell(Finding::Wait(wait));
        })?;
    }
    locks::cycles(&blocked_by).into_iter().for_each(|cycle| tell(Finding::Cycle(cycle)));
    Ok(())
}

/// The value to follow, which the thread is about to use.
struct Suspect {
    role: Role,
    place: Place,
    reader: Option<Instruction>,
}

fn explain_crash(nav: &mut Navigator, fault: Option<Fault>, tell: Tell) -> Result<()> {
    let allocator = Allocator::find(nav);
    let (heap, mut blocks, mut passages) = (Heap(&allocator), Vec::new(), Vec::new());
    let suspect = match (suspect_of_free(nav, &allocator, &mut blocks)?, fault) {
        (Some(suspect), _) => Some(suspect),
        (_, Some(Fault { culprit: Culprit::Operand(role, place), instruction, address, .. })) => {
            let may_be_block =
                |it: &Addr| *it >= LOWEST_HEAP && role == Role::Pointer && !allocator.is_absent();
            if let Some(address) = address.filter(may_be_block) {
                let load = Access::if_on_heap(nav, address, instruction.as_ref())?;
                passages.extend(load.map(|load| Passage { load, store: None }));
            }
            Some(Suspect { role, place, reader: instruction })
        }
        (_, Some(Fault { culprit: Culprit::None, .. })) => None,
        (_, trap) => {
            let flags = abort::go_to_last_test(nav, trap.is_some())?;
            flags.map(|place| Suspect { role: Role::Tested, place, reader: None })
        }
    };
    let Some(suspect) = suspect else { return Ok(()) };
    passages.extend(follow(nav, &allocator, &suspect, tell)?.1);

    // Two links in one block, as a copy within it makes, have one history.
    let mut told = Vec::new();
    let later = passages.iter().map(|passage| heap.history(nav, passage).transpose());
    for block in blocks.into_iter().map(Ok).chain(later.flatten()) {
        let block = block?;
        let key = (block.start, block.history[0].site.event);
        if !told.iter().any(|(known, problem)| {
            *known == key && (block.problem.is_none() || *problem == block.problem)
        }) {
            told.push((key, block.problem));
            tell(Finding::Block(block));
        }
    }
    Ok(())
}

/// If the failure is inside a call that frees what is not a live block, goes to that call. Otherwise
/// it moves nothing.
fn suspect_of_free(
    nav: &mut Navigator,
    allocator: &Allocator,
    blocks: &mut Vec<Block>,
) -> Result<Option<Suspect>> {
    let space = nav.space();
    let stack = nav.stack(&space, DEEPEST_STACK)?;
    let call = allocator.call_on(&stack).filter(|(_, function)| function.frees());
    let Some(frame) = call.and_then(|(depth, _)| stack[depth].frame) else { return Ok(None) };
    let failure = nav.spot()?;
    if allocator.go_to_entry(nav, frame)?.is_some() {
        let (entry, pointer) = (nav.spot()?, Addr(nav.registers()?.rdi));
        let (block, is_valid) = Heap(allocator).freeing(nav, pointer)?;
        // `realloc` of a null pointer only allocates.
        if !is_valid && !pointer.is_null() {
            blocks.extend(block);
            nav.return_to(&entry)?;
            return Ok(Some(Suspect {
                role: Role::Freed,
                place: Place::register(Register::RDI),
                reader: None,
            }));
        }
    }
    nav.return_to(&failure).map(|()| None)
}

/// Returns the moment of the last link, and the value's stays on the heap.
fn follow(
    nav: &mut Navigator,
    allocator: &Allocator,
    suspect: &Suspect,
    tell: Tell,
) -> Result<(Option<Spot>, Vec<Passage>)> {
    let &Suspect { role, place, reader } = suspect;
    let value = nav.read(place)?.filter(|_| role != Role::Tested).map(Hex);
    let used = matches!(role, Role::Tested | Role::Freed).then(|| nav.site()).transpose()?;
    let used = used.and_then(|site| site.own_frame().cloned());
    tell(Finding::BadValue(BadValue { role, place: place.to_string(), value, used }));
    let mut tell_link = |link| tell(Finding::Link(link));
    let mut chain = Chain::new(allocator, &mut tell_link);
    chain.follow(nav, place, reader.as_ref())?;
    Ok((chain.end, chain.passages))
}
