//! The state that a point names, and how a stopped thread differs from it.

use std::{fmt, io};

use trace_format::{Addr, PAGE_SIZE, Point, Registers};
use zerocopy::IntoBytes;

use super::expected::{DifferingPages, PageHashes, Sweep};
use super::vectors;
use crate::executor::{Place, Probe, Test};
use crate::sys::scatter;
use crate::tracee::{Gpr, Memory, Stopped, Task};

const DIRECTION_FLAG: u64 = 1 << 10;

pub struct Target {
    pub registers: Registers,
    extended: Vec<u8>,
    witnesses: Vec<(Addr, u64)>,
    hashes: PageHashes,
}

/// How a moment differs from the target.
#[derive(Clone, Debug)]
pub struct Mismatch {
    /// Tests that the target passes and this moment fails.
    pub tests: Vec<Test>,
    registers: Vec<String>,
    vectors: bool,
    witnesses: Vec<Addr>,
    /// Compared only if all else matches.
    pages: Option<DifferingPages>,
}

impl Target {
    pub fn new(point: &Point, mut hashes: PageHashes) -> Self {
        hashes.shuffle();
        let witnesses = point.witnesses.iter().take(scatter::MAX_PIECES).collect();
        Self { registers: point.registers, extended: point.extended.0.to_vec(), witnesses, hashes }
    }

    pub fn register_tests(&self) -> Vec<Test> {
        register_values(self.registers).collect()
    }

    pub fn compare(
        &self,
        stopped: &Stopped,
        memory: &Memory,
        sweep: &mut Sweep,
    ) -> io::Result<Option<Mismatch>> {
        let (task, expected, found) = (stopped.task(), self.registers, stopped.registers()?);
        let both = register_values(expected).zip(register_values(found));
        let mut tests: Vec<Test> = both.filter(|(a, b)| a != b).map(|(test, _)| test).collect();
        let mut registers: Vec<String> = tests.iter().map(|test| name(test.place)).collect();
        let others = [
            ("the direction flag", (expected.eflags ^ found.eflags) & DIRECTION_FLAG != 0),
            ("fs_base", expected.fs_base != found.fs_base),
            ("gs_base", expected.gs_base != found.gs_base),
        ];
        registers.extend(others.iter().filter(|other| other.1).map(|other| other.0.to_owned()));

        let witnesses = self.differing_witnesses(task);
        tests.extend(witnesses.iter().map(|&(at, value)| Test { place: Place::Word(at), value }));
        let witnesses: Vec<Addr> = witnesses.iter().map(|witness| witness.0).collect();

        let vectors = vectors::differences(&self.extended, stopped.extended_state()?.area());
        tests.extend(vectors.iter().flatten());
        let vectors = !vectors.is_empty();

        let mut pages = None;
        if registers.is_empty() && witnesses.is_empty() && !vectors {
            let differing = self.hashes.some_differing(task, memory, sweep);
            if differing.is_empty() {
                return Ok(None);
            }
            let testable = differing.iter().filter(|expected| {
                expected.pages.length == PAGE_SIZE
                    && task.read_value::<u8>(expected.pages.start).is_ok()
            });
            tests.extend(
                testable.map(|it| Test { place: Place::Page(it.pages.start), value: it.hash }),
            );
            pages = Some(DifferingPages::new(&differing));
        }
        Ok(Some(Mismatch { tests, registers, vectors, witnesses, pages }))
    }

    /// It overlooks the witnesses after one that cannot be read. That is safe, since their pages are
    /// compared as well.
    fn differing_witnesses(&self, task: Task) -> Vec<(Addr, u64)> {
        let pieces: Vec<_> = self.witnesses.iter().map(|(address, _)| [address.0, 8]).collect();
        let mut found = vec![0u64; pieces.len()];
        let count = scatter::read(task.0, &pieces, found.as_mut_bytes()).unwrap_or(0) / 8;
        let both = self.witnesses.iter().zip(&found[..count]);
        both.filter(|((_, value), found)| value != *found).map(|(witness, _)| *witness).collect()
    }
}

fn register_values(registers: Registers) -> impl Iterator<Item = Test> {
    let general =
        Gpr::ALL.map(|gpr| Test { place: Place::Register(gpr), value: gpr.get(registers) });
    general
        .into_iter()
        .chain([Test { place: Place::Flags, value: registers.eflags & Probe::FLAGS }])
}

fn name(place: Place) -> String {
    match place {
        Place::Register(register) => format!("{register:?}").to_lowercase(),
        _ => "the flags".to_owned(),
    }
}

impl Mismatch {
    /// Smaller for a moment that is more like the target.
    pub fn distance(&self) -> (usize, usize, usize) {
        let pages = self.pages.as_ref().map_or(0, |pages| pages.0.len());
        (self.registers.len() + usize::from(self.vectors), self.witnesses.len(), pages)
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(pages) = &self.pages {
            return write!(f, "the registers match, but {pages}");
        }
        let vectors = self.vectors.then(|| "floating-point or vector registers".to_owned());
        let words = self.witnesses.iter().take(4).map(|address| format!("the word at {address}"));
        let parts: Vec<_> = self.registers.iter().cloned().chain(vectors).chain(words).collect();
        write!(f, "these differ: {}", parts.join(", "))
    }
}
