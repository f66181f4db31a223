//! `backspin dump`.

use std::io::{self, Write};

use anyhow::Result;

use crate::trace::Trace;

pub fn run(trace: &Trace) -> Result<()> {
    let mut cursor = trace.cursor();
    while let Some(entry) = cursor.read()? {
        writeln!(io::stdout(), "{:?}", entry.event())?;
    }
    Ok(())
}
