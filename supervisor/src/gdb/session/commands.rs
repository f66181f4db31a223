//! Backspin's own commands, which arrive through `monitor` or `qRRCmd`. Tools written for rr parse
//! the replies.

use std::time::Duration;

use anyhow::{Result, ensure};
use trace_format::Addr;

use super::Session;

/// Where the script reads the reply to `monitor quietly`. No program has memory there.
const REPLY: Addr = Addr(0xffff_bac0_0000_0000);

const USAGE: &str = "The commands are `when`, `when-tid`, `when-time`, `elapsed-time`, \
    `info processes`, `checkpoint [NOTE]`, `info checkpoints`, `delete checkpoint N` and \
    `checkpoint-memory`.";

impl Session {
    /// Runs a command, and returns the lines to show.
    pub fn command(&mut self, line: &str) -> String {
        self.forget_run();
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            // These are the script's, and no user's.
            ["quietly", "restart", number] => self.reply = self.prepare_restart(number),
            ["quietly", "after-restart"] => self.reply = self.after_restart(),
            ["quietly", "origin", ref words @ ..] => self.reply = self.origin(words),
            ["quietly", ref words @ ..] => self.reply = self.users_command(words) + "\n",
            ["reply"] => return self.reply.clone(),
            ["before-continue"] => self.prepare_continue(),
            ["catch-forks"] => self.catching.forks = true,
            ["catch-execs"] => self.catching.execs = true,
            ["end-calls"] => {
                if let Err(error) = self.end_calls() {
                    return format!("Cannot return to the replay: {error:#}.\n");
                }
            }
            ref words => return self.users_command(words) + "\n",
        }
        String::new()
    }

    /// The script's view of the latest reply, as a C string. It is `None` for other addresses.
    pub(super) fn read_reply(&self, start: Addr, buffer: &mut [u8]) -> Option<usize> {
        let rest = self.reply.as_bytes().get((start - REPLY) as usize..)?;
        let bytes = rest.iter().copied().chain(std::iter::repeat(0));
        buffer.iter_mut().zip(bytes).for_each(|(to, from)| *to = from);
        Some(buffer.len())
    }

    fn users_command(&mut self, words: &[&str]) -> String {
        match *words {
            ["when"] => format!("Completed event: {}", self.debugger.event_number()),
            ["when-tid"] => {
                format!("Current tid: {}", self.protocol_id(self.debugger.current_thread()))
            }
            ["elapsed-time"] => {
                let elapsed =
                    self.debugger.time().saturating_sub(self.debugger.trace().header().started);
                format!("Elapsed Time (s): {:.6}", Duration::from_nanos(elapsed).as_secs_f64())
            }
            ["when-time"] => {
                format!("Wall-clock time: {}", (self.spell_time)(self.debugger.time()))
            }
            ["info", "processes"] => self.list_processes(),
            ["checkpoint", ref note @ ..] => self
                .add_checkpoint(&note.join(" "))
                .unwrap_or_else(|error| format!("Cannot make a checkpoint: {error:#}.")),
            ["info", "checkpoints"] => self.checkpoints.list(),
            ["delete", "checkpoint", number] => self.checkpoints.delete(number),
            ["checkpoint-memory"] => {
                let (count, bytes) = self.debugger.checkpoint_memory();
                format!("{count} automatic checkpoints hold {} MiB.", bytes >> 20)
            }
            _ => USAGE.into(),
        }
    }

    fn list_processes(&self) -> String {
        let rows = self.debugger.processes().into_iter().map(|process| {
            let mark = if process.pid == self.debugger.pid() { '*' } else { ' ' };
            format!("\n{mark} {}\t{}", process.pid, process.path.escape_ascii())
        });
        format!("  PID\tProgram{}", rows.collect::<String>())
    }

    fn add_checkpoint(&mut self, note: &str) -> Result<String> {
        self.end_calls()?;
        ensure!(!self.debugger.is_in_copy(), "a function that gdb called is still running");
        self.checkpoints.add(&mut self.debugger, self.selected, note)
    }
}
