//! Backspin's own debugger commands, which arrive through `monitor` or `qRRCmd`, and the arguments
//! of `run`. Tools written for rr parse the replies.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use trace_format::ThreadId;

use super::target::Inferior;
use crate::debugger::Bookmark;

const USAGE: &str = "The commands are `when`, `checkpoint [NOTE]`, `info checkpoints`, \
    `delete checkpoint N` and `checkpoint-memory`.";

struct Checkpoint {
    bookmark: Bookmark,
    thread: ThreadId,
    event: u64,
    note: String,
}

/// The user's checkpoints, by number.
#[derive(Default)]
pub struct Checkpoints {
    all: BTreeMap<u64, Checkpoint>,
    made: u64,
}

/// Returns the text to show.
pub fn run(inferior: &mut Inferior, line: &str) -> String {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["when"] => format!("Completed event: {}", inferior.debugger.event_number()),
        ["checkpoint", ref note @ ..] => add_checkpoint(inferior, note.join(" "))
            .unwrap_or_else(|error| format!("Cannot make a checkpoint: {error:#}.")),
        ["info", "checkpoints"] => list_checkpoints(&inferior.checkpoints),
        ["delete", "checkpoint", number] => {
            match number.parse().ok().and_then(|it| inferior.checkpoints.all.remove(&it)) {
                Some(_) => format!("Deleted checkpoint {number}."),
                None => format!("No checkpoint number {number}."),
            }
        }
        ["checkpoint-memory"] => {
            let (count, bytes) = inferior.debugger.checkpoint_memory();
            format!("{count} automatic checkpoints hold {} MiB.", bytes >> 20)
        }
        _ => USAGE.into(),
    }
}

fn add_checkpoint(inferior: &mut Inferior, mut note: String) -> Result<String> {
    inferior.end_calls()?;
    ensure!(!inferior.debugger.is_in_copy(), "a function that gdb called is still running");
    let (debugger, thread) = (&mut inferior.debugger, inferior.selected);
    if note.is_empty() {
        note = debugger.registers(thread)?.ip().to_string();
    }
    let (bookmark, event) = (debugger.bookmark()?, debugger.event_number());
    let Checkpoints { all, made } = &mut inferior.checkpoints;
    *made += 1;
    let reply = format!("Checkpoint {made} at {note}");
    all.insert(*made, Checkpoint { bookmark, thread, event, note });
    Ok(reply)
}

fn list_checkpoints(checkpoints: &Checkpoints) -> String {
    if checkpoints.all.is_empty() {
        return "No checkpoints.".into();
    }
    let rows = checkpoints.all.iter().map(|(id, it)| format!("\n{id}\t{}\t{}", it.event, it.note));
    format!("ID\tWhen\tWhere{}", rows.collect::<String>())
}

/// Goes where an argument of `run` says: nothing is the start, `N` an event and `cN` a checkpoint.
/// Returns the thread to show.
pub fn jump(
    inferior: &mut Inferior,
    place: &str,
    interrupted: &mut dyn FnMut() -> bool,
) -> Result<ThreadId> {
    if let Some(number) = place.strip_prefix('c') {
        let checkpoint = number.parse().ok().and_then(|it| inferior.checkpoints.all.get(&it));
        let checkpoint = checkpoint.with_context(|| {
            format!("there is no checkpoint {number}; `info checkpoints` lists them")
        })?;
        inferior.debugger.go_to_bookmark(&checkpoint.bookmark)?;
        return Ok(checkpoint.thread);
    }
    if place.is_empty() {
        inferior.debugger.restart()?;
    } else {
        let event = place.parse().ok().with_context(|| {
            format!("`run` takes the number of an event, or nothing, and not {place:?}")
        })?;
        inferior.debugger.go_to_event(event, interrupted)?;
    }
    Ok(inferior.debugger.current_thread())
}
