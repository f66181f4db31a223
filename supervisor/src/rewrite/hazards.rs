//! The instructions in a file that would make two runs differ, and their replacements.

use std::cell::LazyCell;
use std::ops::Range;

use memchr::memmem;
use trace_format::{Addr, Instruction, PAGE_SIZE, Span};

use super::cpuid::{self, CPUID, XGETBV};
use super::elf::Elf;
use super::{Code, inputs, resolver, time_stamp};
use crate::cpu::Shown;

const PART: u64 = 4 << 20;

/// What must change in an executable file wherever it is mapped. All of it changes in place.
#[derive(Debug, Default)]
pub struct Hazards {
    /// Offsets in the file, and the bytes to put there.
    edits: Vec<(u64, Vec<u8>)>,
    /// More of the same, for a program that has seen the CPU's real features.
    late_edits: Vec<(u64, Vec<u8>)>,
    /// The traps for each `rdtsc`, for an address space in which the CPU does not trap them.
    time_stamps: Vec<(u64, Vec<u8>)>,
    /// The pages of the file that hold no other.
    known_pages: Vec<Range<u64>>,
    /// False if the file may hold a `cpuid` that has no edit, as any file but ELF may.
    pub is_complete: bool,
}

/// Finds the hazards of a file. One that is not x86-64 ELF has none. `pause` is called after each
/// few megabytes, so that a large file need not be in memory all at once.
pub fn scan(file: &[u8], cpu: Shown, pause: impl Fn()) -> Hazards {
    let Some(elf) = Elf::parse(file) else { return Hazards::default() };
    let (mut edits, mut late_edits, mut is_complete) = (Vec::new(), Vec::new(), true);
    let (mut time_stamps, mut known_pages) = (Vec::new(), Vec::new());
    let has_fips_data = LazyCell::new(|| {
        let data = elf.section(".rodata");
        data.is_some_and(|data| {
            parts(data, &pause)
                .any(|part| is_in_fips_module(data.around(part.start, PAGE_SIZE, PART)))
        })
    });
    for (offset, segment) in elf.executable_segments() {
        let place = |address: Addr| offset + (address - segment.start);
        let parts = parts(segment, &pause);
        let (mut has_cpuid, mut is_known) = (false, true);
        for part in parts.clone() {
            let (sites, has_doubts) = cpuid::find(&elf, segment, part, CPUID);
            is_complete &= !has_doubts;
            has_cpuid |= !sites.is_empty();
            edits
                .extend(sites.into_iter().map(|site| (place(site), vec![Instruction::CPUID_TRAP])));
            for (site, trap) in inputs::find(&elf, segment, part) {
                let is_spared = inputs::is_hidden_by_cpuid(&trap)
                    && (is_in_fips_module(segment.around(site, PART / 2, PART / 2))
                        || *has_fips_data);
                if is_spared { &mut late_edits } else { &mut edits }.push((place(site), trap));
            }
            let found = is_known.then(|| time_stamp::find(&elf, segment, part)).flatten();
            is_known = found.is_some();
            time_stamps.extend(found.into_iter().flatten().map(|(site, trap)| (place(site), trap)));
            if cpu.0.is_some() {
                let trap = [&[Instruction::CPUID_TRAP], &XGETBV[1..]].concat();
                let (sites, _) = cpuid::find(&elf, segment, part, XGETBV);
                edits.extend(sites.into_iter().map(|site| (place(site), trap.clone())));
            }
        }
        let end = Addr(place(segment.end()));
        known_pages.extend(is_known.then_some(Addr(offset).page_down().0..end.page_up().0));
        // Resolvers are in the loader or a static program, beside the `cpuid` that picks one.
        for part in parts.take_while(|_| has_cpuid && !elf.has_interpreter()) {
            let code = segment.between(part.start, part.end() + (resolver::SEQUENCE as u64 - 1));
            let resolvers = resolver::find(code.bytes, cpu.xcr0());
            edits.extend(resolvers.map(|(at, bytes)| (place(code.start) + at as u64, bytes)));
            let detours = resolver::avoid_xsavec(code.bytes, cpu.xcr0()).into_iter();
            late_edits.extend(detours.map(|(at, bytes)| (place(code.start) + at as u64, bytes)));
        }
    }
    Hazards { edits, late_edits, time_stamps, known_pages, is_complete }
}

/// The FIPS builds of BoringSSL and AWS-LC hash their code as they start, and abort if a byte has changed.
/// They ask `cpuid` before they use `rdrand`, so it needs no trap there.
/// A static build keeps this message among that code, and a shared one with other data.
fn is_in_fips_module(surroundings: Code) -> bool {
    memmem::find(surroundings.bytes, b"FIPS integrity test").is_some()
}

fn parts(all: Code, pause: &impl Fn()) -> impl Iterator<Item = Span> + Clone {
    (0..all.bytes.len() as u64).step_by(PART as usize).map(move |at| {
        if at > 0 {
            pause();
        }
        Span { start: all.start + at, length: PART }
    })
}

impl Hazards {
    /// The writes for a mapping at `range` of the file from `offset` on.
    pub fn patches(&self, range: Span, offset: u64) -> Vec<(Addr, Vec<u8>)> {
        Self::place(&self.edits, range, offset)
    }

    /// The further writes for a program that was running before it was recorded.
    pub fn late_patches(&self, range: Span, offset: u64) -> Vec<(Addr, Vec<u8>)> {
        Self::place(&self.late_edits, range, offset)
    }

    /// Whether [`Self::time_stamp_patches`] leaves no `rdtsc` in this part of the file.
    pub fn has_all_time_stamps(&self, part: &Range<u64>) -> bool {
        self.known_pages.iter().any(|known| known.start <= part.start && part.end <= known.end)
    }

    pub fn time_stamp_patches(&self, range: Span, offset: u64) -> Vec<(Addr, Vec<u8>)> {
        Self::place(&self.time_stamps, range, offset)
    }

    fn place(edits: &[(u64, Vec<u8>)], range: Span, offset: u64) -> Vec<(Addr, Vec<u8>)> {
        let mapped = Span { start: Addr(offset), length: range.length };
        let edits = edits.iter().map(|(at, bytes)| Code { start: Addr(*at), bytes });
        edits
            .map(|edit| edit.between(mapped.start, mapped.end()))
            .filter(|edit| !edit.bytes.is_empty())
            .map(|edit| (range.start + (edit.start - mapped.start), edit.bytes.to_vec()))
            .collect()
    }
}

/// How far the function at an offset in a file reaches before that offset, and after it.
pub fn function_around(file: &[u8], offset: u64) -> Option<(u64, u64)> {
    let elf = Elf::parse(file)?;
    let address = address_of_code(&elf, offset)?;
    let function = elf.function(address)?;
    Some((address - function.start, function.end() - address))
}

fn address_of_code(elf: &Elf, offset: u64) -> Option<Addr> {
    elf.executable_segments().find_map(|(start, code)| {
        let within = offset.wrapping_sub(start);
        (within < code.bytes.len() as u64).then(|| code.start + within)
    })
}

/// Whether the code at an offset in a file lies outside all of its functions. It was then written
/// by hand, and may be entered at any instruction.
pub fn is_hand_written(file: &[u8], offset: u64) -> bool {
    // Go describes its functions in a table of its own.
    let elf = Elf::parse(file).filter(|it| it.has_index() && it.section(".gopclntab").is_none());
    elf.is_some_and(|elf| {
        address_of_code(&elf, offset).is_some_and(|it| elf.function(it).is_none())
    })
}
