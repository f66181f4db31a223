//! Says, of an instruction that is about to run, where each byte that it writes comes from.

use iced_x86::{
    ConditionCode, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};
use trace_format::Addr;

use super::code::spell;
use super::place::{Cell, Place, State};
use crate::debugger::condition_holds;

/// What an instruction writes of a place, and where it takes that from.
#[derive(Debug)]
pub struct Write {
    pub part: Place,
    pub flow: Flow,
}

#[derive(Debug, PartialEq)]
pub enum Flow {
    Copy(Place),
    Constant,
    /// The address of something on the stack.
    StackAddress,
    Computed(Vec<Place>),
    /// A syscall's result, or what the CPU says of itself.
    Input,
    /// An instruction that is not described here.
    Unknown,
}

#[derive(Clone, Copy, PartialEq)]
enum Byte {
    Kept,
    From(Cell),
    Constant,
    Computed,
    Input,
}

/// The word at `fs:0x28`, with which compilers guard return addresses, never changes.
const STACK_GUARD: u64 = 0x28;

fn is_write(access: OpAccess) -> bool {
    use OpAccess::*;
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

fn is_read(access: OpAccess) -> bool {
    use OpAccess::*;
    matches!(access, Read | CondRead | ReadWrite | ReadCondWrite)
}

/// Whether an instruction can write some of a whole register, in any state.
pub fn may_write(factory: &mut InstructionInfoFactory, it: &Instruction, whole: Register) -> bool {
    let mut used = factory.info(it).used_registers().iter();
    it.mnemonic() == Mnemonic::Syscall && whole == Register::RAX
        || used.any(|used| is_write(used.access()) && used.register().full_register() == whole)
}

/// The first run of bytes in `place` that an instruction writes, if it writes any.
pub fn write_to(instruction: &Instruction, state: &State, place: Place) -> Option<Write> {
    let mut factory = InstructionInfoFactory::new();
    let it = Operands { instruction, info: factory.info(instruction), state };
    let bytes: Vec<_> = (0..place.size).map(|at| it.byte(place.start.plus(at))).collect();
    let start = bytes.iter().position(|byte| *byte != Byte::Kept)?;
    let continues = |(at, byte): &(usize, &Byte)| match bytes[start] {
        Byte::From(first) => **byte == Byte::From(first.plus(*at)),
        first => **byte == first,
    };
    let size = bytes[start..].iter().enumerate().take_while(continues).count();
    let part = Place::new(place.start.plus(start), size);
    let flow = match bytes[start] {
        Byte::From(cell) => Flow::Copy(Place::new(cell, size)),
        Byte::Constant => Flow::Constant,
        Byte::Input => Flow::Input,
        Byte::Computed | Byte::Kept => it.computation(part),
    };
    Some(Write { part, flow })
}

/// The whole of an operand, if it is a register or memory.
pub fn operand(instruction: &Instruction, state: &State, operand: u32) -> Option<Place> {
    let mut factory = InstructionInfoFactory::new();
    let it = Operands { instruction, info: factory.info(instruction), state };
    Some(Place::new(it.start(operand)?, it.size(operand)))
}

pub fn is_conditional_move(instruction: &Instruction) -> bool {
    instruction.condition_code() != ConditionCode::None && instruction.op_count() == 2
}

struct Operands<'a> {
    instruction: &'a Instruction,
    info: &'a InstructionInfo,
    state: &'a State<'a>,
}

impl Operands<'_> {
    fn start(&self, operand: u32) -> Option<Cell> {
        match self.instruction.try_op_kind(operand).ok()? {
            OpKind::Register => Some(Cell::of(self.instruction.op_register(operand), 0)),
            _ if self.is_memory(operand) => {
                self.state.address(self.instruction, operand).map(Cell::Memory)
            }
            _ => None,
        }
    }

    fn is_memory(&self, operand: u32) -> bool {
        use OpKind::*;
        matches!(
            self.instruction.op_kind(operand),
            Memory | MemorySegRSI | MemoryESRDI | MemorySegRDI
        )
    }

    fn size(&self, operand: u32) -> usize {
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.instruction.op_register(operand).size(),
            _ if self.is_memory(operand) => self.instruction.memory_size().size(),
            _ => 8,
        }
    }

    fn index_in(&self, operand: u32, cell: Cell) -> Option<usize> {
        (operand < self.instruction.op_count()).then_some(())?;
        cell.beyond(self.start(operand)?).filter(|at| *at < self.size(operand))
    }

    fn take(&self, operand: u32, at: usize) -> Byte {
        self.start(operand).map_or(Byte::Constant, |start| Byte::From(start.plus(at)))
    }

    fn writes(&self, cell: Cell) -> bool {
        match cell {
            Cell::Flags(bits) => self.instruction.rflags_modified() & bits != 0,
            Cell::Register(Register::RAX, _)
                if self.instruction.mnemonic() == Mnemonic::Syscall =>
            {
                true
            }
            Cell::Register(..) => self.info.used_registers().iter().any(|used| {
                let part = used.register();
                is_write(used.access())
                    && cell.beyond(Cell::of(part, 0)).is_some_and(|at| at < part.size())
            }),
            Cell::Memory(address) => self.info.used_memory().iter().any(|used| {
                let start = used.virtual_address(0, |register, _, _| self.state.term(register));
                let Some(start) = start.filter(|_| is_write(used.access())) else { return false };
                match self.repeated_span(Addr(start)) {
                    Some((start, length)) => address - start < length,
                    None if self.instruction.code().is_save_restore_instruction() => {
                        address - Addr(start) < 1 << 14
                    }
                    None => address - Addr(start) < used.memory_size().size() as u64,
                }
            }),
        }
    }

    /// The lowest address and the length of what a repeated instruction covers from `first` on.
    fn repeated_span(&self, first: Addr) -> Option<(Addr, u64)> {
        const DIRECTION_FLAG: u64 = 1 << 10;
        let (it, registers) = (self.instruction, self.state.registers);
        (it.is_string_instruction() && (it.has_rep_prefix() || it.has_repne_prefix()))
            .then_some(())?;
        let size = it.memory_size().size() as u64;
        let length = registers.rcx.saturating_mul(size);
        Some((
            if registers.eflags & DIRECTION_FLAG == 0 { first } else { first + size - length },
            length,
        ))
    }

    fn byte(&self, cell: Cell) -> Byte {
        use Mnemonic::*;
        if !self.writes(cell) {
            return Byte::Kept;
        }
        let (it, registers) = (self.instruction, self.state.registers);
        let stack = |at: usize| Byte::From(Cell::Memory(Addr(registers.rsp) + at as u64));
        match (it.mnemonic(), cell) {
            (_, Cell::Flags(_)) => Byte::Computed,
            (Syscall | Rdtsc | Rdtscp | Rdrand | Rdseed | Rdpid | Cpuid | Xgetbv, _) => Byte::Input,
            (Call, Cell::Memory(_)) => Byte::Constant,
            (Push, Cell::Memory(address)) => {
                self.take(0, (address + 8 - Addr(registers.rsp)) as usize)
            }
            (Pop, _) => self.index_in(0, cell).map_or(Byte::Computed, stack),
            (Leave, Cell::Register(Register::RBP, at)) => {
                Byte::From(Cell::Memory(Addr(registers.rbp) + at as u64))
            }
            (Movsb | Movsw | Movsd | Movsq, Cell::Memory(address))
                if it.is_string_instruction() =>
            {
                Byte::From(Cell::Memory(Addr(registers.rsi) + (address - Addr(registers.rdi))))
            }
            (Stosb | Stosw | Stosd | Stosq, Cell::Memory(address)) => {
                self.take(1, (address - Addr(registers.rdi)) as usize % self.size(1))
            }
            (Cdqe, Cell::Register(_, ..4)) | (Cwde, Cell::Register(_, ..2)) => Byte::From(cell),
            (Vzeroupper, Cell::Register(_, ..16)) => Byte::Kept,
            (Vzeroupper | Vzeroall, _) => Byte::Constant,
            (Xchg | Xadd, _) if let Some(at) = self.index_in(1, cell) => self.take(0, at),
            (Cmpxchg, _) => self.exchanged_byte(cell),
            _ if let Some(at) = self.index_in(0, cell) => {
                self.masked(at).unwrap_or_else(|| self.result(at))
            }
            // What a write leaves of a register's wider forms is zero.
            (_, Cell::Register(whole, _))
                if it.op_count() > 1 && it.op0_register().full_register() == whole =>
            {
                Byte::Constant
            }
            _ => Byte::Computed,
        }
    }

    fn exchanged_byte(&self, cell: Cell) -> Byte {
        let size = self.size(0);
        let accumulator = Cell::of(Register::RAX, 0);
        let read = |start| self.state.read(Place::new(start, size));
        let is_swapped = self.start(0).and_then(read) == read(accumulator);
        match (self.index_in(0, cell), cell.beyond(accumulator)) {
            (Some(at), _) if is_swapped => self.take(1, at),
            (None, Some(at)) if !is_swapped && at < size => self.take(0, at),
            (None, Some(_)) if !is_swapped => Byte::Constant,
            _ => Byte::Kept,
        }
    }

    /// What becomes of a byte of the result that a mask register leaves out.
    fn masked(&self, at: usize) -> Option<Byte> {
        let mask = Some(self.instruction.op_mask()).filter(|mask| *mask != Register::None)?;
        let element = at / self.instruction.memory_size().element_size().max(1);
        let left_out = if self.instruction.zeroing_masking() { Byte::Constant } else { Byte::Kept };
        (self.state.mask(mask)? >> element & 1 == 0).then_some(left_out)
    }

    /// A byte of the first operand.
    #[rustfmt::skip]
    fn result(&self, at: usize) -> Byte {
        use Mnemonic::*;
        let it = self.instruction;
        let immediate = it.op_kinds().last() == Some(OpKind::Immediate8) && it.op_count() > 2;
        let choice = if immediate { usize::from(it.immediate8()) } else { 0 };
        // The two sources of a vector instruction, of which the first may also be the result.
        let right = it.op_count().saturating_sub(1 + u32::from(immediate));
        let left = right.saturating_sub(1);
        let from_left = |from| if left == 0 && from == at { Byte::Kept } else { self.take(left, from) };
        let (lane, within) = (at / 16 * 16, at % 16);
        let widen = |size: usize| if at < size { self.take(1, at) } else { Byte::Constant };
        let insert = |size: usize, slots: usize| match at.checked_sub(choice % slots * size) {
            Some(from) if from < size => self.take(right, from),
            _ => from_left(at),
        };
        let extract = |size: usize, slots: usize| match at < size {
            true => self.take(1, choice % slots * size + at),
            false => Byte::Constant,
        };
        let interleave = |size: usize, half: usize| {
            let from = lane + half + within / (2 * size) * size + within % size;
            if (within / size).is_multiple_of(2) { from_left(from) } else { self.take(right, from) }
        };
        let has_memory = it.op_kinds().any(|kind| kind == OpKind::Memory);
        match it.mnemonic() {
            _ if is_conditional_move(it) => if condition_holds(self.instruction, self.state.registers.eflags) { self.take(1, at) } else { Byte::Kept },
            Mov | Xchg | Movnti | Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Lddqu | Movntdq
            | Movntps | Movntpd | Movntdqa | Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa | Vmovdqu
            | Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 | Vlddqu | Vmovntdq
            | Vmovntps | Vmovntpd | Vmovntdqa => self.take(1, at),
            Movzx => widen(self.size(1)),
            Movsx | Movsxd if at < self.size(1) => self.take(1, at),
            Movd | Vmovd => widen(4),
            Movq | Vmovq => widen(8),
            Movss | Vmovss => if has_memory { widen(4) } else { insert(4, 1) },
            Movsd | Vmovsd => if has_memory { widen(8) } else { insert(8, 1) },
            Movlps | Movlpd | Vmovlps | Vmovlpd => insert(8, 1),
            Movhps | Movhpd | Vmovhps | Vmovhpd if self.is_memory(0) => self.take(1, 8 + at),
            Movhps | Movhpd | Vmovhps | Vmovhpd | Movlhps | Vmovlhps | Punpcklqdq | Vpunpcklqdq
            | Unpcklpd | Vunpcklpd => interleave(8, 0),
            Movhlps | Vmovhlps => if at < 8 { self.take(right, 8 + at) } else { from_left(at) },
            Punpckhqdq | Vpunpckhqdq | Unpckhpd | Vunpckhpd => interleave(8, 8),
            Punpckldq | Vpunpckldq | Unpcklps | Vunpcklps => interleave(4, 0),
            Punpcklwd | Vpunpcklwd => interleave(2, 0),
            Punpcklbw | Vpunpcklbw => interleave(1, 0),
            Pinsrq | Vpinsrq => insert(8, 2),
            Pinsrd | Vpinsrd => insert(4, 4),
            Pextrq | Vpextrq => extract(8, 2),
            Pextrd | Vpextrd => extract(4, 4),
            Vinserti128 | Vinsertf128 => insert(16, 2),
            Vextracti128 | Vextractf128 => extract(16, 2),
            Vpbroadcastb => self.take(1, 0),
            Vpbroadcastw => self.take(1, at % 2),
            Vpbroadcastd | Vbroadcastss => self.take(1, at % 4),
            Vpbroadcastq | Vbroadcastsd => self.take(1, at % 8),
            Movddup | Vmovddup => self.take(1, lane + at % 8),
            Pshufd | Vpshufd => self.take(1, lane + (choice >> (within / 4 * 2) & 3) * 4 + at % 4),
            Shufpd | Vshufpd => {
                let from = lane + (choice >> (at / 8) & 1) * 8 + at % 8;
                if within < 8 { from_left(from) } else { self.take(right, from) }
            }
            Shufps | Vshufps => {
                let from = lane + (choice >> (within / 4 * 2) & 3) * 4 + at % 4;
                if within < 8 { from_left(from) } else { self.take(right, from) }
            }
            _ => Byte::Computed,
        }
    }

    /// The variables from which `part` is computed.
    fn computation(&self, part: Place) -> Flow {
        use Mnemonic::*;
        let it = self.instruction;
        let is_on_stack = |register: Register| {
            let value = self.state.term(register).unwrap_or(0);
            register == Register::RSP
                || register == Register::RBP
                    && value.wrapping_sub(self.state.registers.rsp) < 1 << 20
        };
        let accumulator = |size| Place::new(Cell::of(Register::RAX, 0), size);
        let mut sources = Vec::new();
        match it.mnemonic() {
            _ if matches!(part.start, Cell::Register(Register::RSP, _)) => {
                return Flow::StackAddress;
            }
            _ if it.code().is_save_restore_instruction() => return Flow::Unknown,
            _ if it.is_string_instruction() && matches!(part.start, Cell::Register(..)) => {
                return Flow::Computed(vec![part]);
            }
            Lea if is_on_stack(it.memory_base()) => return Flow::StackAddress,
            Lea => {
                let terms = [it.memory_base(), it.memory_index()].into_iter();
                sources.extend(terms.filter(|it| it.is_gpr()).map(Place::register));
            }
            And if it.try_immediate(1).is_ok_and(|mask| mask == 0) => {}
            Or if it.try_immediate(1).is_ok_and(|mask| mask == u64::MAX) => {}
            Cdq | Cdqe => sources.push(accumulator(4)),
            Cqo => sources.push(accumulator(8)),
            Cwd | Cwde => sources.push(accumulator(2)),
            Sbb if it.op1_kind() == OpKind::Register && it.op0_register() == it.op1_register() => {
                sources.push(Place::new(Cell::Flags(it.rflags_read()), 1));
            }
            _ if it.condition_code() != ConditionCode::None => {
                sources.push(Place::new(Cell::Flags(it.rflags_read()), 1));
            }
            mnemonic => {
                if matches!(mnemonic, Mul | Imul | Div | Idiv) && it.op_count() == 1
                    || mnemonic == Cmpxchg
                {
                    sources.push(accumulator(self.size(0)));
                }
                let is_guard = it.memory_segment() == Register::FS
                    && it.memory_base() == Register::None
                    && it.memory_displacement64() == STACK_GUARD;
                for operand in (0..it.op_count()).filter(|at| is_read(self.info.op_access(*at))) {
                    match self.start(operand) {
                        Some(Cell::Memory(_)) if is_guard => {}
                        Some(start) => match self.source_in(operand, start, part) {
                            Some(source) => sources.push(source),
                            None => return Flow::Unknown,
                        },
                        None => {}
                    }
                }
                let is_zeroed =
                    it.op_count() > 1 && (0..it.op_count()).all(|at| !self.is_memory(at));
                if sources.is_empty() && !is_zeroed {
                    return Flow::Unknown;
                }
            }
        }
        sources.dedup();
        if sources.is_empty() { Flow::Constant } else { Flow::Computed(sources) }
    }

    /// The bytes of an operand that go into `part`. Of a vector, that is known only if the
    /// instruction works on its lowest element, or on each element by itself.
    fn source_in(&self, operand: u32, start: Cell, part: Place) -> Option<Place> {
        let is_known = |register: Register| register.is_gpr() || register.is_zmm();
        if matches!(start, Cell::Register(register, _) if !is_known(register)) {
            return None;
        }
        if self.size(operand) <= 8 {
            return Some(Place::new(start, self.size(operand)));
        }
        let text = spell(self.instruction);
        let name = text.split(' ').next()?.trim_start_matches('v');
        let by_element = ["padd", "psub", "pand", "por", "pxor", "andp", "orp", "xorp"];
        if by_element.iter().any(|prefix| name.starts_with(prefix)) {
            Some(Place::new(start.plus(self.index_in(0, part.start)?), part.size))
        } else if name.ends_with("ss") || name.contains("ss2") {
            Some(Place::new(start, 4))
        } else {
            (name.ends_with("sd") || name.contains("sd2")).then(|| Place::new(start, 8))
        }
    }
}
