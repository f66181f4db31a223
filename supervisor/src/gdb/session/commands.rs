//! Backspin's own commands, which arrive through `monitor` or `qRRCmd`. Tools written for rr parse
//! the replies.

use anyhow::{Result, ensure};

use super::Session;

const USAGE: &str = "The commands are `when`, `checkpoint [NOTE]`, `info checkpoints`, \
    `delete checkpoint N` and `checkpoint-memory`.";

impl Session {
    /// Runs a command, and returns the lines to show.
    pub fn command(&mut self, line: &str) -> String {
        let text = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["when"] => format!("Completed event: {}", self.debugger.event_number()),
            ["checkpoint", ref note @ ..] => self
                .add_checkpoint(&note.join(" "))
                .unwrap_or_else(|error| format!("Cannot make a checkpoint: {error:#}.")),
            ["info", "checkpoints"] => self.checkpoints.list(),
            ["delete", "checkpoint", number] => self.checkpoints.delete(number),
            ["checkpoint-memory"] => {
                let (count, bytes) = self.debugger.checkpoint_memory();
                format!("{count} automatic checkpoints hold {} MiB.", bytes >> 20)
            }
            ["end-calls"] => match self.end_calls() {
                Ok(()) => return String::new(),
                Err(error) => format!("Cannot return to the replay: {error:#}."),
            },
            _ => USAGE.into(),
        };
        text + "\n"
    }

    fn add_checkpoint(&mut self, note: &str) -> Result<String> {
        self.end_calls()?;
        ensure!(!self.debugger.is_in_copy(), "a function that gdb called is still running");
        self.checkpoints.add(&mut self.debugger, self.selected, note)
    }
}
