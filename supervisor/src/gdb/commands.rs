//! Backspin's own debugger commands, which arrive through `monitor` or `qRRCmd`.

use super::target::Inferior;

/// Returns the text to show.
pub fn run(inferior: &mut Inferior, line: &str) -> String {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["when"] => format!("Completed event: {}", inferior.debugger.event_number()),
        _ => "The only command is `when`.".into(),
    }
}
