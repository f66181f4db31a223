//! Random commands, and their packets.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;

use super::log::{Log, State};
use super::{Addresses, WATCHED_BYTES};

#[derive(Debug, Default)]
pub struct Command {
    pub backward: bool,
    pub step: Option<String>,
    /// Each with any conditions, of which one must hold.
    pub breakpoints: BTreeMap<u64, Vec<Condition>>,
    pub watchpoints: Vec<Watchpoint>,
    pub passes_signals: bool,
    /// The numbers of the syscalls to catch.
    pub syscalls: Vec<u64>,
}

/// That a bit of a word is set.
#[derive(Debug)]
pub struct Condition {
    word: Word,
    bit: u8,
}

#[derive(Debug)]
enum Word {
    Register(usize),
    Counter(usize),
}

#[derive(Debug)]
pub struct Watchpoint {
    pub range: Range<u64>,
    pub reads: bool,
    pub writes: bool,
}

impl Command {
    pub fn random(random: &mut Rng, log: &Log, from: usize) -> Self {
        let any = |random: &mut Rng| log.state(random.usize(..log.entries.len()));
        let step = match random.u8(..6) {
            0 | 1 => Some(log.state(from).thread.clone()),
            2 => Some(any(random).thread.clone()),
            _ => None,
        };
        // At times there are more than the debug registers hold.
        let count = random.choice([0, 0, 1, 1, 2, 2, 7]).unwrap();
        let breakpoint = |_| {
            let (address, count) = (any(random).ip, random.u8(..3));
            (address, (0..count).map(|_| Condition::random(random)).collect())
        };
        let breakpoints = (0..count).map(breakpoint).collect();
        let count = random.choice([0, 0, 0, 1, 1, 2, 7]).unwrap();
        let watchpoints = (0..count).map(|_| Watchpoint::random(random, log.addresses)).collect();
        let (backward, passes_signals) = (random.bool(), random.u8(..4) == 0);
        let count = if step.is_none() { random.u8(..3) } else { 0 };
        let syscalls = (0..count).map(|_| random.choice(&log.syscalls).unwrap().number).collect();
        Self { backward, step, breakpoints, watchpoints, passes_signals, syscalls }
    }

    pub fn catch_packet(&self) -> String {
        let numbers: String = self.syscalls.iter().map(|number| format!(";{number:x}")).collect();
        format!("QCatchSyscalls:{}{numbers}", u8::from(!numbers.is_empty()))
    }

    /// What follows `Z` and `z` for each trap, and what follows that after `Z`.
    pub fn traps(&self, addresses: Addresses) -> Vec<(String, String)> {
        let breakpoints = self.breakpoints.iter().map(|(address, conditions)| {
            let list: String = conditions.iter().map(|it| it.packet(addresses)).collect();
            (format!("0,{address:x},1"), if list.is_empty() { list } else { format!(";{list}") })
        });
        let watchpoints = self.watchpoints.iter().map(|Watchpoint { range, reads, writes }| {
            let kind = 1 + u8::from(*writes) + 2 * u8::from(*reads);
            (format!("{kind},{:x},{:x}", range.start, range.end - range.start), String::new())
        });
        breakpoints.chain(watchpoints).collect()
    }
}

impl Condition {
    fn random(random: &mut Rng) -> Self {
        let word = match random.bool() {
            true => Word::Register(random.usize(..16)),
            false => Word::Counter(random.usize(..8)),
        };
        Self { word, bit: random.u8(..5) }
    }

    pub fn holds(&self, state: &State) -> bool {
        let word = match self.word {
            Word::Register(number) => state.register(number),
            Word::Counter(index) => state.counter(index),
        };
        word >> self.bit & 1 != 0
    }

    fn packet(&self, addresses: Addresses) -> String {
        let word = match self.word {
            Word::Register(number) => format!("26{number:04x}"),
            Word::Counter(index) => format!("25{:016x}1a", addresses.watched + 8 * index as u64),
        };
        let bytecode = format!("{word}22{:02x}0b22010f27", self.bit);
        format!("X{:x},{bytecode}", bytecode.len() / 2)
    }
}

impl Watchpoint {
    fn random(random: &mut Rng, Addresses { watched, .. }: Addresses) -> Self {
        let (offset, length) = match random.u8(..4) {
            0 | 1 => (8 * random.u64(..8), 8),
            2 => (random.u64(..100), random.u64(1..12)),
            _ => (random.u64(..WATCHED_BYTES), random.u64(1..300)),
        };
        let range = watched + offset..watched + WATCHED_BYTES.min(offset + length);
        let (reads, writes) = random.choice([(true, false), (false, true), (true, true)]).unwrap();
        Self { range, reads, writes }
    }
}
