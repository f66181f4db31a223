//! The user's checkpoints. Tools written for rr parse the replies.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use linux_raw_sys::general::PROT_EXEC;
use trace_format::{ObjectId, ThreadId};

use crate::debugger::{Bookmark, Debugger};

struct Checkpoint {
    bookmark: Bookmark,
    thread: ThreadId,
    program: Program,
    event: u64,
    note: String,
}

#[derive(Default)]
pub struct Checkpoints {
    by_number: BTreeMap<u64, Checkpoint>,
    made: u64,
}

impl Checkpoints {
    pub fn add(&mut self, debugger: &mut Debugger, thread: ThreadId, note: &str) -> Result<String> {
        let note = match note {
            "" => debugger.registers(thread)?.ip().to_string(),
            _ => note.into(),
        };
        let (bookmark, event) = (debugger.bookmark()?, debugger.event_number());
        self.made += 1;
        let reply = format!("Checkpoint {} at {note}", self.made);
        self.by_number.insert(
            self.made,
            Checkpoint { bookmark, thread, program: Program::of(debugger), event, note },
        );
        Ok(reply)
    }

    /// The number of the one that was made last.
    pub fn latest(&self) -> u64 {
        self.made
    }

    pub fn delete(&mut self, number: &str) -> String {
        match number.parse().ok().and_then(|number| self.by_number.remove(&number)) {
            Some(_) => format!("Deleted checkpoint {number}."),
            None => format!("No checkpoint number {number}."),
        }
    }

    pub fn list(&self) -> String {
        if self.by_number.is_empty() {
            return "No checkpoints.".into();
        }
        let rows =
            self.by_number.iter().map(|(id, it)| format!("\n{id}\t{}\t{}", it.event, it.note));
        format!("ID\tWhen\tWhere{}", rows.collect::<String>())
    }

    /// Whether the checkpoint exists, and is in the process and the program that are being debugged.
    pub fn is_in_present_program(&self, debugger: &Debugger, number: &str) -> bool {
        self.get(number)
            .is_ok_and(|checkpoint| checkpoint.program.agrees_with(&Program::of(debugger)))
    }

    pub fn exists(&self, number: &str) -> bool {
        self.get(number).is_ok()
    }

    /// Returns the thread that was selected when the checkpoint was made.
    pub fn go_to(&self, debugger: &mut Debugger, number: &str) -> Result<ThreadId> {
        let checkpoint = self.get(number)?;
        debugger.go_to_bookmark(&checkpoint.bookmark)?;
        Ok(checkpoint.thread)
    }

    fn get(&self, number: &str) -> Result<&Checkpoint> {
        let checkpoint = number.parse().ok().and_then(|number| self.by_number.get(&number));
        checkpoint.with_context(|| {
            format!("there is no checkpoint {number}; `info checkpoints` lists them")
        })
    }
}

/// What gdb has read of a process.
struct Program {
    pid: i32,
    executable: ObjectId,
    /// The object behind each path whose code is mapped.
    files: HashMap<Vec<u8>, ObjectId>,
}

impl Program {
    fn of(debugger: &Debugger) -> Self {
        let code = debugger.mappings().into_iter().filter(|it| it.protection & PROT_EXEC != 0);
        let files = code.filter_map(|mapping| Some((mapping.path, mapping.object?))).collect();
        Self { pid: debugger.pid(), executable: debugger.executable().0, files }
    }

    /// gdb knows a library by its name, and would not notice that another has taken its place.
    fn agrees_with(&self, other: &Self) -> bool {
        (self.pid, self.executable) == (other.pid, other.executable)
            && self.files.iter().all(|(path, id)| other.files.get(path).is_none_or(|it| it == id))
    }
}
