//! A module's call frame information, from `.eh_frame` and from Go's `.debug_frame`.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, Encoding, EvaluationResult, Expression,
    FrameDescriptionEntry, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
    UnwindTableRow, Value,
};
use object::{Object, ObjectSection};

use super::module::{Reader, reader};
use super::{Parsed, section};

/// General registers by their DWARF numbers, then the instruction pointer. Some may be unknown.
pub type Known = [Option<u64>; 17];
pub const RSP: usize = 7;
pub const RIP: usize = 16;

/// Reads a word of the program's memory.
pub type ReadWord<'a> = &'a dyn Fn(u64) -> Option<u64>;

struct Entry {
    range: Range<u64>,
    description: FrameDescriptionEntry<Reader>,
    is_in_eh_frame: bool,
}

pub struct Tables {
    eh_frame: EhFrame<Reader>,
    debug_frame: DebugFrame<Reader>,
    bases: BaseAddresses,
    /// In order of address.
    entries: Vec<Entry>,
}

/// The state of a function's caller.
pub struct Caller {
    pub registers: Known,
    /// Whether a signal interrupted it, so that its next instruction follows no call.
    pub was_interrupted: bool,
}

impl Tables {
    pub fn of(elf: &Parsed) -> Self {
        let contents = |name| reader(section(elf, name).unwrap_or_default());
        let address = |name| elf.section_by_name(name).map_or(0, |section| section.address());
        let bases = BaseAddresses::default().set_eh_frame(address(".eh_frame"));
        let bases = bases.set_text(address(".text"));
        let eh_frame = EhFrame::from(contents(".eh_frame"));
        let debug_frame = DebugFrame::from(contents(".debug_frame"));
        let mut entries = read_entries(&eh_frame, &bases, true);
        entries.extend(read_entries(&debug_frame, &bases, false));
        entries.sort_by_key(|entry| entry.range.start);
        Self { eh_frame, debug_frame, bases, entries }
    }

    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        Some(self.entry(address)?.range.clone())
    }

    /// The register and the offset whose sum is the frame's address, at an instruction.
    pub fn frame_rule(&self, address: u64) -> Option<(usize, i64)> {
        match self.row(self.entry(address)?, address)?.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Some((register.0.into(), *offset)),
            CfaRule::Expression(_) => None,
        }
    }

    /// The caller's stack pointer is the frame's address, unless a signal came between.
    pub fn caller(&self, address: u64, known: &Known, read: ReadWord) -> Option<Caller> {
        let entry = self.entry(address)?;
        let row = self.row(entry, address)?;
        let evaluate = |expression: &UnwindExpression<usize>, frame| {
            let expression = match entry.is_in_eh_frame {
                true => expression.get(&self.eh_frame),
                false => expression.get(&self.debug_frame),
            };
            evaluate(expression.ok()?, entry.description.cie().encoding(), frame, known, read)
        };
        let frame = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                (*known.get(usize::from(register.0))?)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        let registers =
            std::array::from_fn(|number| match row.register(gimli::Register(number as u16)) {
                RegisterRule::Undefined if number == RSP => Some(frame),
                RegisterRule::Undefined if number == RIP => None,
                RegisterRule::Undefined | RegisterRule::SameValue => known[number],
                RegisterRule::Offset(offset) => read(frame.wrapping_add_signed(offset)),
                RegisterRule::ValOffset(offset) => Some(frame.wrapping_add_signed(offset)),
                RegisterRule::Register(other) => *known.get(usize::from(other.0))?,
                RegisterRule::Expression(it) => read(evaluate(&it, Some(frame))?),
                RegisterRule::ValExpression(it) => evaluate(&it, Some(frame)),
                _ => None,
            });
        Some(Caller { registers, was_interrupted: entry.description.is_signal_trampoline() })
    }

    fn entry(&self, address: u64) -> Option<&Entry> {
        let after = self.entries.partition_point(|entry| entry.range.start <= address);
        self.entries[..after].last().filter(|entry| entry.range.contains(&address))
    }

    fn row(&self, entry: &Entry, address: u64) -> Option<UnwindTableRow<usize>> {
        let (mut context, it, bases) = (UnwindContext::new(), &entry.description, &self.bases);
        let row = match entry.is_in_eh_frame {
            true => it.unwind_info_for_address(&self.eh_frame, bases, &mut context, address),
            false => it.unwind_info_for_address(&self.debug_frame, bases, &mut context, address),
        };
        row.ok().cloned()
    }
}

fn read_entries<S: UnwindSection<Reader>>(
    section: &S,
    bases: &BaseAddresses,
    is_in_eh_frame: bool,
) -> Vec<Entry> {
    let (mut all, mut entries) = (Vec::new(), section.entries(bases));
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(description) = partial.parse(S::cie_from_offset)
        {
            let range = description.initial_address()..description.end_address();
            all.push(Entry { range, description, is_in_eh_frame });
        }
    }
    all
}

fn evaluate(
    expression: Expression<Reader>,
    encoding: Encoding,
    frame: Option<u64>,
    known: &Known,
    read: ReadWord,
) -> Option<u64> {
    let mut evaluation = expression.evaluation(encoding);
    evaluation.set_max_iterations(1000);
    frame.into_iter().for_each(|frame| evaluation.set_initial_value(frame));
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => return evaluation.value_result()?.to_u64(u64::MAX).ok(),
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(read(address)?))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = (*known.get(usize::from(register.0))?)?;
                evaluation.resume_with_register(Value::Generic(value))
            }
            _ => return None,
        };
    }
}
