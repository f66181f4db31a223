//! `origin EXPR`, which tells where a value came from.
//!
//! Only gdb can evaluate an expression, and only the server can read one. So the script hands over the
//! words, and gets back a gdb command that evaluates the address and asks the question.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use trace_format::Addr;

use super::Session;
use crate::debugger::Interrupted;
use crate::explain::report::Finding;
use crate::explain::text::{Prose, clean};
use crate::explain::{self, Place};

/// gdb does not pass Ctrl-C on while it waits for a reply, so the search must end by itself.
const TIME_LIMIT: Duration = Duration::from_secs(120);

const USAGE: &str =
    "Usage: origin [--go] EXPR, where EXPR is in memory, or is a register such as $rax.";

/// The command that is under way.
#[derive(Default)]
pub struct Question {
    words: Vec<String>,
    /// Whether to move to the value's source.
    goes: bool,
    /// The checkpoint there.
    destination: Option<u64>,
}

impl Session {
    /// Takes one step of the script's command, and returns the reply.
    pub(super) fn origin(&mut self, words: &[&str]) -> String {
        let question = &mut self.question;
        match *words {
            ["begin"] => *question = Question::default(),
            ["word", "--go" | "-go"] if question.words.is_empty() => question.goes = true,
            ["word", ref rest @ ..] => question.words.push(rest.join(" ")),
            ["locate"] => return question.locating_command(),
            ["memory", address, size]
                if let (Ok(address), Ok(size)) = (address.parse(), size.parse()) =>
            {
                return self.answer(Place::memory(Addr(address), size), None);
            }
            ["register", name, value] if let Some(place) = Place::named(name) => {
                return self.answer(place, value.parse().ok());
            }
            ["move"] => {
                return question.destination.map_or("echo".into(), |it| format!("restart {it}"));
            }
            _ => return format!("{USAGE}\n"),
        }
        String::new()
    }

    /// `shown` is the value that gdb has for a register.
    fn answer(&mut self, place: Place, shown: Option<u64>) -> String {
        let mut text = String::new();
        if let Err(error) = self.follow(place, shown, &mut text) {
            text += &clean(&format!("Cannot follow the value: {error:#}."));
            text.push('\n');
        }
        text
    }

    fn follow(&mut self, place: Place, shown: Option<u64>, text: &mut String) -> Result<()> {
        self.end_calls()?;
        ensure!(!self.debugger.is_in_copy(), "a function that gdb called is still running");
        let value = place.value_in(&self.debugger, self.selected)?.context("it cannot be read")?;
        ensure!(
            shown.is_none_or(|shown| place.part_of(shown, place) == value),
            "the register has changed since the selected frame made its call; select frame 0"
        );
        let (here, began) = (self.debugger.brief_bookmark()?, Instant::now());
        let mut prose = Prose::new(None);
        let mut tell = |finding| *text += &prose.word(&finding);
        let mut is_late = || began.elapsed() > TIME_LIMIT;
        let outcome = match explain::origin(
            &mut self.debugger,
            self.selected,
            place,
            &mut is_late,
            &mut tell,
        ) {
            Ok(thread) if self.question.goes => {
                let made =
                    self.checkpoints.add(&mut self.debugger, thread, "the origin of a value");
                made.map(|reply| {
                    *text += &format!("{reply}\n");
                    self.question.destination = Some(self.checkpoints.latest());
                })
            }
            Err(error) if error.is::<Interrupted>() => {
                tell(Finding::Unfinished(format!("{} seconds are up", TIME_LIMIT.as_secs())));
                Ok(())
            }
            outcome => outcome.map(drop),
        };
        self.debugger.go_to_bookmark(&here).and(outcome)
    }
}

impl Question {
    fn locating_command(&self) -> String {
        let expression = self.words.join(" ");
        match expression.strip_prefix('$').filter(|name| Place::named(name).is_some()) {
            Some(name) => format!(r#"eval "monitor quietly origin register {name} %lu", ${name}"#),
            None if expression.is_empty() => "monitor quietly origin".into(),
            None => format!(
                r#"eval "monitor quietly origin memory %lu %lu", &({expression}), sizeof({expression})"#
            ),
        }
    }
}
