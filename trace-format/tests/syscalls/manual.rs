//! Keeps the lists in `docs/syscalls.md` the same as the table.

use std::collections::BTreeMap;
use std::fmt::Write;

use backspin_trace_format::syscalls::{Handler, Param, SlowCall, Syscall, rows};

use crate::rows::family;

const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/syscalls.md");
const MARKER: &str = "<!-- The rest is generated from the table. -->\n";

fn is_supported(row: &Syscall) -> bool {
    !matches!(row.handler(), Handler::Slow(SlowCall::Refuse { .. } | SlowCall::EndTrace { .. }))
}

fn lists_commands(row: &Syscall) -> bool {
    row.params().contains(&Param::Command)
        && (!is_supported(row) || row.handler() == Handler::Slow(SlowCall::Undescribed))
}

fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// What is refused, by reason, error and whether there is a warning.
type Refusals = BTreeMap<(&'static str, u32, bool), Vec<String>>;

fn collect_refusals(row: &Syscall, label: String, refusals: &mut Refusals) {
    if let Handler::Slow(SlowCall::Refuse { errno, reason, quiet }) = row.handler() {
        let other = if row.cases().next().is_some() { "any other " } else { "" };
        refusals.entry((reason, errno, quiet)).or_default().push(format!("{other}{label}"));
    }
    for case in row.cases() {
        collect_refusals(&case.row, format!("{label} with {}", list(case.names())), refusals);
    }
}

fn list_unrecordable(row: &Syscall, label: String, text: &mut String) -> std::fmt::Result {
    if let Handler::Slow(SlowCall::EndTrace { reason }) = row.handler() {
        let other = if row.cases().next().is_some() { "any other " } else { "" };
        writeln!(text, "| {other}{label} | {reason} |")?;
    }
    row.cases().try_for_each(|case| {
        list_unrecordable(&case.row, format!("{label} with {}", list(case.names())), text)
    })
}

fn generate() -> Result<String, std::fmt::Error> {
    let mut rows: Vec<_> = rows().map(|(_, row)| row).collect();
    rows.sort_by_key(|row| row.name());
    let mut text = String::new();

    let mut refusals = Refusals::new();
    for row in &rows {
        collect_refusals(row, list([row.name()]), &mut refusals);
    }
    writeln!(text, "\n## Refused\n\n| call | error | warning | reason |\n|---|---|---|---|")?;
    for ((reason, errno, quiet), calls) in refusals {
        let errno = syscalls::Errno::new(errno as i32).name().unwrap();
        let warning = if quiet { "no" } else { "yes" };
        writeln!(text, "| {} | `{errno}` | {warning} | {reason} |", calls.join("; "))?;
    }

    writeln!(text, "\n## Calls that end the trace\n\nThey run as they do natively.\n")?;
    writeln!(text, "| call | reason |\n|---|---|")?;
    for row in &rows {
        list_unrecordable(row, list([row.name()]), &mut text)?;
    }

    writeln!(text, "\n## Supported commands\n\n| call | commands |\n|---|---|")?;
    for row in rows.iter().filter(|row| lists_commands(row)) {
        let cases = row.cases().filter(|case| is_supported(&case.row));
        let mut names: Vec<_> = cases.flat_map(|case| case.names()).collect();
        names.sort();
        writeln!(text, "| `{}` | {} |", row.name(), list(names))?;
    }

    rows.retain(|row| family(row).into_iter().any(is_supported));
    writeln!(text, "\n## Supported calls\n\nThere are {}.\n", rows.len())?;
    for rows in rows.chunk_by(|a, b| a.name()[..1] == b.name()[..1]) {
        writeln!(text, "- {}", list(rows.iter().map(|row| row.name())))?;
    }
    Ok(text)
}

#[test]
fn the_manual_is_current() {
    let manual = std::fs::read_to_string(MANUAL).unwrap();
    let (prose, _) = manual.split_once(MARKER).unwrap();
    let current = format!("{prose}{MARKER}{}", generate().unwrap());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(MANUAL, current).unwrap();
    } else {
        assert!(manual == current, "docs/syscalls.md is stale; run this test with UPDATE_DOCS=1");
    }
}
