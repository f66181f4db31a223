//! Choosing words that probably change from lap to lap. Replay can compare a word in a few cycles,
//! and needs hundreds for a page. A poor choice slows replay down, but cannot mislead it.

use std::collections::{BTreeSet, HashMap, HashSet};

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, OpKind};
use trace_format::{Addr, PAGE_SIZE, Registers};

use super::operands::address_term;
use super::pages::PAGE;
use crate::tracee::{Gpr, Memory};

const STACK_WORDS: u64 = 16;
const NEARBY_INSTRUCTIONS: usize = 64;
/// Limits on words that are chosen because they have changed since an earlier point.
const CHANGED_WORDS: usize = 64;
const CHANGED_WORDS_PER_PAGE: usize = 8;
/// How many copies of pages outlast a point, and how many more it may add.
const COPIES: usize = 128;

/// Copies of pages that changed lately, each with the number of the point at which it was taken.
#[derive(Default)]
pub struct History {
    copies: HashMap<Addr, (u64, Vec<u8>)>,
    points: u64,
}

/// The witnesses of one point, picked from its pages as they are read.
pub struct Witnesses {
    history: History,
    wanted: BTreeSet<Addr>,
    chosen: Vec<[u64; 2]>,
    /// For each page, how many of its words changed, and some of them.
    changes: Vec<(usize, Vec<[u64; 2]>)>,
}

impl Witnesses {
    pub fn new(memory: &Memory, registers: Registers, mut history: History) -> Self {
        history.make_room();
        let stack = (0..STACK_WORDS).map(|word| registers.rsp.wrapping_add(8 * word));
        let pointed_at = Gpr::ALL.map(|register| register.get(registers));
        let addresses = stack.chain(pointed_at).chain(nearby_operands(memory, registers));
        let wanted = addresses.map(|address| Addr(address & !7)).collect();
        Self { history, wanted, chosen: Vec::new(), changes: Vec::new() }
    }

    pub fn look_at(&mut self, page: Addr, bytes: &[u8], changed: bool) {
        let words = bytes.as_chunks::<8>().0;
        let witness = |index: usize| [page.0 + 8 * index as u64, u64::from_le_bytes(words[index])];
        let wanted = self.wanted.range(page..page + PAGE_SIZE);
        self.chosen.extend(wanted.map(|address| witness((*address - page) as usize / 8)));

        let History { copies, points } = &mut self.history;
        if !changed || copies.len() >= 2 * COPIES && !copies.contains_key(&page) {
            return;
        }
        let (taken, copy) = copies.entry(page).or_insert_with(|| (0, vec![0; PAGE]));
        let old = copy.as_chunks::<8>().0;
        let changed: Vec<usize> = (0..words.len()).filter(|at| words[*at] != old[*at]).collect();
        let sample = changed.iter().step_by(changed.len().div_ceil(CHANGED_WORDS_PER_PAGE).max(1));
        self.changes.push((changed.len(), sample.copied().map(witness).collect()));
        copy.copy_from_slice(bytes);
        *taken = *points;
    }

    pub fn finish(mut self) -> (Vec<[u64; 2]>, History) {
        // A word that changed alone is more likely a counter than one among many.
        self.changes.sort_by_key(|(count, _)| *count);
        let changed = self.changes.into_iter().flat_map(|(_, sample)| sample);
        let others = changed.filter(|[address, _]| !self.wanted.contains(&Addr(*address)));
        self.chosen.extend(others.take(CHANGED_WORDS));
        (self.chosen, self.history)
    }
}

impl History {
    fn make_room(&mut self) {
        self.points += 1;
        let mut by_age: Vec<_> =
            self.copies.iter().map(|(page, (taken, _))| (*taken, *page)).collect();
        by_age.sort_unstable();
        for (_, page) in &by_age[..by_age.len().saturating_sub(COPIES)] {
            self.copies.remove(page);
        }
    }
}

/// What the next few instructions would access if the registers stayed as they are.
fn nearby_operands(memory: &Memory, registers: Registers) -> Vec<u64> {
    let value_of = |register, _, _| address_term(registers, register);
    let (mut operands, mut seen) = (Vec::new(), HashSet::new());
    let mut starts = vec![registers.rip];
    while let Some(start) = starts.pop() {
        let mut code = [0; 128];
        let length = memory.peek(Addr(start), &mut code);
        for instruction in Decoder::with_ip(64, &code[..length], start, DecoderOptions::NONE) {
            if seen.len() == NEARBY_INSTRUCTIONS {
                return operands;
            } else if instruction.is_invalid() || !seen.insert(instruction.ip()) {
                break;
            }
            let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory);
            operands
                .extend(operand.and_then(|at| instruction.virtual_address(at as u32, 0, value_of)));
            let target = instruction.near_branch_target();
            starts.extend((target != 0).then_some(target));
            if leaves(&instruction) {
                // A loop closes with a branch backwards, so what follows it matters less.
                break;
            }
        }
    }
    operands
}

fn leaves(instruction: &Instruction) -> bool {
    match instruction.flow_control() {
        FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => false,
        FlowControl::ConditionalBranch => instruction.near_branch_target() <= instruction.ip(),
        _ => true,
    }
}
