//! The instructions in a file that would make two runs differ, and their replacements.

use trace_format::{Addr, Instruction, Span};

use super::elf::Elf;
use super::{Code, cpuid, resolver};

/// What must change in an executable file wherever it is mapped. All of it changes in place.
#[derive(Debug, Default)]
pub struct Hazards {
    /// Offsets in the file, and the bytes to put there.
    edits: Vec<(u64, Vec<u8>)>,
    /// The code of any other file has not been looked at.
    pub is_elf: bool,
}

/// Finds the hazards of a file. One that is not x86-64 ELF has none.
pub fn scan(file: &[u8]) -> Hazards {
    let Some(elf) = Elf::parse(file) else { return Hazards::default() };
    let mut edits = Vec::new();
    for (offset, segment) in elf.executable_segments() {
        let sites = cpuid::find(&elf, segment);
        // Resolvers are in the loader or a static program, beside the `cpuid` that picks one.
        if !sites.is_empty() && !elf.has_interpreter() {
            let resolvers = resolver::find(segment.bytes);
            edits.extend(resolvers.map(|(at, code)| (offset + at as u64, code)));
        }
        let trap = |site| (offset + (site - segment.start), vec![Instruction::CPUID_TRAP]);
        edits.extend(sites.into_iter().map(trap));
    }
    Hazards { edits, is_elf: true }
}

impl Hazards {
    /// The writes for a mapping at `range` of the file from `offset` on.
    pub fn patches(&self, range: Span, offset: u64) -> Vec<(Addr, Vec<u8>)> {
        let mapped = Span { start: Addr(offset), length: range.length };
        let edits = self.edits.iter().map(|(at, bytes)| Code { start: Addr(*at), bytes });
        edits
            .map(|edit| edit.between(mapped.start, mapped.end()))
            .filter(|edit| !edit.bytes.is_empty())
            .map(|edit| (range.start + (edit.start - mapped.start), edit.bytes.to_vec()))
            .collect()
    }
}
