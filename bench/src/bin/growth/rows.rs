//! The kinds of work. To add one, add it here.

pub struct Row {
    pub name: &'static str,
    /// A C program, from the repository's root. It is built as `./program`.
    pub source: &'static str,
    /// Its arguments, which the amount of work follows as the last.
    pub arguments: &'static [&'static str],
    /// The smaller amount.
    pub amount: u64,
}

const fn crowd(name: &'static str, arguments: &'static [&'static str]) -> Row {
    Row { name, source: "tests/guests/crowd.c", arguments, amount: 400 }
}

const fn storage(name: &'static str, arguments: &'static [&'static str], amount: u64) -> Row {
    Row { name, source: "tests/guests/storage.c", arguments, amount }
}

pub const ROWS: &[Row] = &[
    crowd("threads", &["threads"]),
    crowd("processes", &["processes"]),
    crowd("sharers", &["sharers"]),
    crowd("killed-threads", &["killed_threads"]),
    storage("mappings", &["mappings"], 6000),
    storage("shared-pages", &["pages"], 3000),
    storage("sliding-window", &["windows"], 8),
    storage("deleted-files", &["files"], 10),
];
