//! Finds the last write to some memory: by an instruction, by the kernel or by another process.

use std::ops::ControlFlow;

use anyhow::Result;
use iced_x86::{InstructionInfoFactory, OpAccess};
use trace_format::{Addr, Backing, Event, Span};

use super::shared::Views;
use super::{Writer, older_than_trace};
use crate::debugger::Direction;
use crate::explain::flow;
use crate::explain::navigator::Navigator;
use crate::explain::place::Place;
use crate::explain::survey::{Called, Mark};

pub fn last_writer(nav: &mut Navigator, span: Span, value: u64) -> Result<Writer> {
    let place = Place::memory(span.start, span.length as usize);
    loop {
        if !nav.watch(Direction::Backward, span)? {
            return before_start(nav, place, span, value);
        }
        let next = nav.debugger.upcoming_events().next();
        let is_file_write =
            next.as_ref().is_some_and(|it| matches!(it.event(), Event::ObjectWrite { .. }));
        if nav.debugger.running_pid() != Some(nav.debugger.pid()) && !is_file_write {
            return in_other_process(nav, place, span, value);
        }
        let is_running = next.is_some_and(|entry| entry.event().is_stop());
        let stores = nav.instruction()?.filter(|instruction| {
            let mut factory = InstructionInfoFactory::new();
            let mut used = factory.info(instruction).used_memory().iter();
            is_running
                && used.any(|it| !matches!(it.access(), OpAccess::Read | OpAccess::NoMemAccess))
        });
        let Some(instruction) = stores else { return by_kernel(nav, place, span, value) };
        if let Some(write) = flow::write_to(&instruction, &nav.state()?, place) {
            return Ok(Writer::Instruction(instruction, write));
        }
        // A masked store and a failed exchange set a watchpoint off, and write nothing. So that leaves
        // a store through another view of the memory.
        if nav.read(place)? != Some(value) {
            let process = nav.debugger.process();
            for alias in Views::of(nav, span.start)?.addresses_in(process) {
                let alias = Place::memory(alias, place.size);
                if let Some(mut write) = flow::write_to(&instruction, &nav.state()?, alias) {
                    write.part.start =
                        place.start.plus(write.part.start.beyond(alias.start).unwrap_or(0));
                    return Ok(Writer::Instruction(instruction, write));
                }
            }
            return Ok(Writer::Lost(
                "this instruction wrote it in a way that is not followed".into(),
            ));
        }
    }
}

/// The process is at its first instruction, and nothing since has written the memory.
fn before_start(nav: &mut Navigator, place: Place, span: Span, value: u64) -> Result<Writer> {
    if let Some(writer) = in_earlier_view(nav, span, value)? {
        return Ok(writer);
    }
    if !nav.go_to_parent()? {
        let space = nav.space();
        let file = space.mapping_at(span.start).filter(|mapping| !mapping.path.is_empty());
        let file = file.map(|it| format!(", in memory from {}", String::from_utf8_lossy(&it.path)));
        return Ok(Writer::Nothing(older_than_trace(nav) + &file.unwrap_or_default()));
    }
    Ok(match nav.read(place)? == Some(value) {
        true => Writer::Moved(place),
        false => Writer::Lost("it changed as this call made the process".into()),
    })
}

/// Goes on in a process that had the same shared memory before this one did.
fn in_earlier_view(nav: &mut Navigator, span: Span, value: u64) -> Result<Option<Writer>> {
    let Some((address, mark)) = Views::of(nav, span.start)?.latest_before_own() else {
        return Ok(None);
    };
    let (here, place) = (nav.spot()?, Place::memory(address, span.length as usize));
    nav.visit(mark)?;
    nav.thread = nav.debugger.current_thread();
    if nav.read(place)? == Some(value) {
        return Ok(Some(Writer::Moved(place)));
    }
    nav.return_to(&here).map(|()| None)
}

/// Another process is about to run, and to change the memory. Only the result of that is seen from
/// here, so the search goes to the end of it, and on from there in that process.
fn in_other_process(nav: &mut Navigator, place: Place, span: Span, value: u64) -> Result<Writer> {
    let (Some(pid), views) = (nav.debugger.running_pid(), Views::of(nav, span.start)?) else {
        return Ok(Writer::Lost("it changed while no process ran".into()));
    };
    while nav.read(place)? != Some(value) && nav.watch(Direction::Forward, span)? {}
    if nav.debugger.switch_to(pid).is_ok() {
        nav.thread = nav.debugger.current_thread();
        // A child of `vfork` has no view of its own.
        let address = views.addresses_in(nav.debugger.process()).next().unwrap_or(span.start);
        let place = Place::memory(address, place.size);
        if nav.read(place)? == Some(value) {
            return Ok(Writer::Moved(place));
        }
    }
    Ok(Writer::Lost(format!("process {pid} changed it, and its own view of it cannot be found")))
}

enum Effect {
    Wrote(Span),
    Mapped(Backing),
    Discarded,
    MovedFrom(Addr),
    FileChanged,
}

/// One of the next events is an effect that changes the memory.
fn by_kernel(nav: &mut Navigator, place: Place, span: Span, value: u64) -> Result<Writer> {
    let Some((effect, mark, call)) = next_effect(nav, span)? else {
        return Ok(Writer::Lost(
            "the kernel changed it, in a way that the trace does not name".into(),
        ));
    };
    let Some(call) = call else {
        nav.visit(Mark { index: mark.index - 1, ..mark })?;
        return Ok(Writer::Lost(
            "the kernel wrote it outside any syscall, as it does for a signal or on a completion ring".into(),
        ));
    };
    if let Effect::Mapped(Backing::Shared { .. }) = effect {
        nav.visit(mark)?;
        if let Some(writer) = in_earlier_view(nav, span, value)? {
            return Ok(writer);
        }
    }
    let space = matches!(effect, Effect::Mapped(_)).then(|| nav.visit(mark).map(|()| nav.space()));
    let path = space.transpose()?.and_then(|it| Some(it.mapping_at(span.start)?.path.clone()));
    let path = String::from_utf8_lossy(&path.unwrap_or_default()).into_owned();
    nav.visit(call.mark)?;
    let name = call.name();
    Ok(match effect {
        Effect::Wrote(written) => {
            let part = Span::between(written.start.max(span.start), written.end().min(span.end()));
            Writer::Syscall(call, Place::memory(part.start, part.length as usize))
        }
        Effect::FileChanged => Writer::Syscall(call, place),
        Effect::MovedFrom(address) => Writer::Moved(Place::memory(address, place.size)),
        Effect::Discarded => {
            Writer::Nothing(format!("nothing wrote it after {name} reset the memory"))
        }
        Effect::Mapped(_) if path.is_empty() => {
            Writer::Nothing(format!("nothing wrote it after {name} made the memory"))
        }
        Effect::Mapped(_) => {
            Writer::Nothing(format!("nothing wrote it after {name} mapped it from {path}"))
        }
    })
}

fn next_effect(nav: &mut Navigator, span: Span) -> Result<Option<(Effect, Mark, Option<Called>)>> {
    let (now, process) = (nav.debugger.event_index(), nav.debugger.process());
    let mut found: Option<(Effect, Mark, Option<Called>)> = None;
    nav.walk(&mut |event, mark, call| {
        // The event for a request of asynchronous I/O follows the writes that it has made.
        if let Some((_, written, by)) = &mut found {
            if let Event::Completion(done) = event {
                *by = Some(Called::of_request(done, Mark { index: written.index - 1, ..*written }));
            }
            return if matches!(event, Event::Write { .. }) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            };
        }
        let effect = match *event {
            _ if mark.index <= now => None,
            Event::ObjectWrite { .. } | Event::ObjectResize { .. }
                if mark.index == now + 1 || mark.process == process =>
            {
                Some(Effect::FileChanged)
            }
            _ if mark.process != process => None,
            Event::Write { address, bytes } | Event::Poke { address, bytes } => {
                let written = Span { start: address, length: bytes.0.len() as u64 };
                written.overlaps(span).then_some(Effect::Wrote(written))
            }
            Event::Map { range, backing, .. } if range.overlaps(span) => {
                Some(Effect::Mapped(backing))
            }
            Event::Advise { range, .. } if range.overlaps(span) => Some(Effect::Discarded),
            Event::Remap { from, to, .. } if to.overlaps(span) => match span.start - to.start {
                offset if offset >= from.length => Some(Effect::Mapped(Backing::Zeros)),
                offset => {
                    (from.start != to.start).then_some(Effect::MovedFrom(from.start + offset))
                }
            },
            // The process has not run between the debugger's stop and the effect.
            _ if event.is_stop() && mark.index > now + 1 => return ControlFlow::Break(()),
            _ => None,
        };
        found = effect.map(|effect| (effect, mark, call.copied()));
        match found {
            None | Some((Effect::Wrote(_), ..)) => ControlFlow::Continue(()),
            Some(_) => ControlFlow::Break(()),
        }
    })?;
    Ok(found)
}
