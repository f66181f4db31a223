//! Where a process's allocator is entered and left, and going back to its calls.
//!
//! A block's address is known only as its allocation returns. So a search puts conditional
//! breakpoints on the allocator's returns, and goes back from a hit to that call's entry for the size.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use iced_x86::{Code, FlowControl, Instruction, OpKind, Register};
use trace_format::{Addr, Registers, Span};

use super::code::{self, Activation, Space};
use super::navigator::{Breakpoint, Navigator, Spot};
use super::place::Place;
use super::report::Site;
use crate::debugger::{Direction, Gpr};

/// An address is looked for in blocks that start no further below it.
const LARGEST_BLOCK: u64 = 1 << 32;
/// A search gives up after this many blocks that end short of the address.
const MOST_MISSES: usize = 100;
/// No more of one function is read to find its returns.
const MOST_INSTRUCTIONS: usize = 20_000;

/// What a function does, and so which arguments it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Malloc,
    Calloc,
    Memalign,
    PosixMemalign,
    Realloc,
    Free,
}

impl Function {
    fn named(symbol: &str) -> Option<Self> {
        let name =
            ["je_", "_rjem_"].iter().find_map(|it| symbol.strip_prefix(it)).unwrap_or(symbol);
        Some(match name {
            "malloc" | "mallocx" | "_Znwm" | "_Znam" => Self::Malloc,
            "calloc" => Self::Calloc,
            "aligned_alloc" | "memalign" => Self::Memalign,
            "posix_memalign" => Self::PosixMemalign,
            "realloc" | "rallocx" => Self::Realloc,
            "free" | "dallocx" | "sdallocx" | "_ZdlPv" | "_ZdlPvm" | "_ZdaPv" | "_ZdaPvm" => {
                Self::Free
            }
            _ => return None,
        })
    }

    pub fn frees(self) -> bool {
        matches!(self, Self::Realloc | Self::Free)
    }
}

#[derive(Default)]
pub struct Allocator {
    entries: HashMap<Addr, Function>,
    /// The instructions by which allocating functions end, and the register that has the block there.
    exits: HashMap<Addr, Register>,
    /// The instructions of the functions, and of those that they jump to.
    code: HashMap<Addr, Function>,
}

pub struct Allocation {
    pub block: Span,
    /// The block that `realloc` was given.
    pub resized: Option<Addr>,
    pub site: Site,
    /// The call's entry.
    pub spot: Spot,
    /// The state in which it returned, which with its event tells it from other calls.
    returned: Registers,
}

impl Allocation {
    pub fn is(&self, other: &Self) -> bool {
        (self.site.event, self.returned) == (other.site.event, other.returned)
    }
}

/// In glibc the jump goes through a linkage table.
fn leaves_for_memset(space: &Space, it: &Instruction) -> bool {
    let target = || space.function_name(Addr(it.near_branch_target()));
    it.is_jmp_near_indirect() && it.is_ip_rel_memory_operand()
        || it.is_jmp_short_or_near() && target().is_some_and(|name| name.contains("memset"))
}

/// That is how `posix_memalign` hands over its block.
fn is_store_through_pointer(it: &Instruction) -> bool {
    it.code() == Code::Mov_rm64_r64
        && it.op0_kind() == OpKind::Memory
        && (it.memory_index(), it.memory_displacement64()) == (Register::None, 0)
        && it.memory_base() != Register::RSP
}

impl Allocator {
    pub fn find(nav: &mut Navigator) -> Self {
        let (space, mut allocator) = (nav.space(), Self::default());
        let functions = space.functions_named(|name| Function::named(name).is_some());
        for &(address, name, image) in &functions {
            // C++'s operators call `malloc` and `free`, except for jemalloc's own.
            let is_jemalloc = || {
                functions.iter().any(|it| it.1.ends_with("mallocx") && std::ptr::eq(it.2, image))
            };
            if let Some(function) =
                Function::named(name).filter(|_| !name.starts_with("_Z") || is_jemalloc())
                && allocator.entries.insert(address, function).is_none()
            {
                allocator.read_function(nav, &space, address, function);
            }
        }
        allocator
    }

    fn read_function(&mut self, nav: &Navigator, space: &Space, entry: Addr, function: Function) {
        let (mut ways, mut seen) = (vec![entry], HashSet::new());
        while let Some(address) = ways.pop().filter(|_| seen.len() < MOST_INSTRUCTIONS) {
            let Some(it) =
                seen.insert(address).then(|| code::instruction_at(nav.debugger, address)).flatten()
            else {
                continue;
            };
            self.code.entry(address).or_insert(function);
            let (next, target) = (Addr(it.next_ip()), Addr(it.near_branch_target()));
            if function == Function::PosixMemalign && is_store_through_pointer(&it) {
                self.exits.insert(address, it.op1_register());
            }
            match it.flow_control() {
                FlowControl::Return
                    if !matches!(function, Function::Free | Function::PosixMemalign) =>
                {
                    self.exits.insert(address, Register::RAX);
                }
                // `calloc` ends with a jump to `memset`, whose own returns are not the allocator's.
                _ if function == Function::Calloc && leaves_for_memset(space, &it) => {
                    self.exits.insert(address, Register::RDI);
                }
                FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => {}
                FlowControl::UnconditionalBranch => ways.push(target),
                FlowControl::ConditionalBranch => ways.extend([target, next]),
                // A call at the end of a function never returns.
                FlowControl::Call
                    if space.function_at(address).is_some_and(|it| !it.contains(next)) => {}
                _ => ways.push(next),
            }
        }
    }

    pub fn is_absent(&self) -> bool {
        self.entries.is_empty()
    }

    /// The register that has the new block, if an allocating function ends at this address.
    pub fn result_at(&self, address: Addr) -> Option<Register> {
        self.exits.get(&address).copied()
    }

    /// The outermost of its functions on a stack, with its depth.
    pub fn call_on(&self, stack: &[Activation]) -> Option<(usize, Function)> {
        stack
            .iter()
            .enumerate()
            .rev()
            .find_map(|(depth, it)| Some((depth, *self.code.get(&it.ip)?)))
    }

    /// Goes back to where the call with this frame entered the allocator, and says which function it is.
    pub fn go_to_entry(&self, nav: &mut Navigator, frame: u64) -> Result<Option<Function>> {
        let slot = Place::memory(Addr(frame) - 8, 8);
        let at = |entry: &Addr| Breakpoint::when_equal(*entry, Gpr::Rsp, frame.wrapping_sub(8));
        let (entries, returns_to) =
            (self.entries.keys().map(at).collect::<Vec<_>>(), nav.read(slot)?);
        let is_found = nav.run_back(&entries)? && nav.read(slot)? == returns_to;
        Ok(self.entries.get(&nav.registers()?.ip()).copied().filter(|_| is_found))
    }

    /// The allocation that the thread is about to return from.
    pub fn returning(&self, nav: &mut Navigator) -> Result<Option<Allocation>> {
        let returned = nav.registers()?;
        let Some(start) = self.result(returned) else { return Ok(None) };
        let store = nav.instruction()?.filter(is_store_through_pointer);
        let stored_at =
            store.and_then(|it| Gpr::containing(it.memory_base())).map(|it| it.get(returned));
        let frame = match store {
            None => Some(returned.rsp.wrapping_add(8)),
            Some(_) => {
                let space = nav.space();
                nav.stack(&space, 1)?.first().and_then(|it| it.frame)
            }
        };
        let Some(frame) = frame else { return Ok(None) };
        let Some(function) = self.go_to_entry(nav, frame)? else { return Ok(None) };
        let Registers { rdi, rsi, rdx, .. } = nav.registers()?;
        let length = match function {
            Function::Malloc => rdi,
            Function::Calloc => rdi.saturating_mul(rsi),
            Function::Memalign | Function::Realloc => rsi,
            Function::PosixMemalign if stored_at == Some(rdi) => rdx,
            Function::PosixMemalign | Function::Free => return Ok(None),
        };
        let resized = (function == Function::Realloc).then_some(Addr(rdi));
        Ok(Some(Allocation {
            block: Span { start, length },
            resized,
            site: nav.site()?,
            spot: nav.spot()?,
            returned,
        }))
    }

    fn result(&self, registers: Registers) -> Option<Addr> {
        Some(Addr(Gpr::containing(self.result_at(registers.ip())?)?.get(registers)))
    }

    fn exits_with(&self, starts: Span) -> impl Iterator<Item = Breakpoint> {
        let exits =
            self.exits.iter().filter_map(|(at, result)| Some((*at, Gpr::containing(*result)?)));
        exits.map(move |(address, result)| Breakpoint::when_in(address, result, starts))
    }

    fn frees_of(&self, start: Addr) -> impl Iterator<Item = Breakpoint> {
        let frees = self.entries.iter().filter(|(_, function)| function.frees());
        frees.map(move |(entry, _)| Breakpoint::when_equal(*entry, Gpr::Rdi, start.0))
    }

    /// Goes back to the last allocation of a block that an address is in.
    pub fn last_allocation(
        &self,
        nav: &mut Navigator,
        address: Addr,
    ) -> Result<Option<Allocation>> {
        let mapping = nav.space().start_of_run(address);
        let mut lowest = mapping.unwrap_or(Addr(address.0.saturating_sub(LARGEST_BLOCK).max(1)));
        for _ in 0..MOST_MISSES {
            let exits: Vec<_> = self.exits_with(Span::between(lowest, address + 1)).collect();
            if !nav.run_back(&exits)? {
                break;
            }
            let exit = nav.spot()?;
            match self.returning(nav)? {
                Some(found) if found.block.contains(address) => return Ok(Some(found)),
                Some(found) => lowest = found.block.start + 1,
                // The allocator jumps to this code, but something else has called it.
                None => nav.return_to(&exit)?,
            }
        }
        Ok(None)
    }

    /// Goes back to the call that freed the block at `start`, unless it has been allocated since.
    pub fn last_free(&self, nav: &mut Navigator, start: Addr) -> Result<Option<Site>> {
        let all = self.frees_of(start).chain(self.exits_with(Span { start, length: 1 }));
        let is_freed = nav.run_back(&all.collect::<Vec<_>>())?
            && self.entries.contains_key(&nav.registers()?.ip());
        is_freed.then(|| nav.site()).transpose()
    }

    /// Goes to the first call that freed an allocation.
    pub fn first_free(&self, nav: &mut Navigator, allocation: &Allocation) -> Result<Option<Site>> {
        nav.return_to(&allocation.spot)?;
        let frees: Vec<_> = self.frees_of(allocation.block.start).collect();
        nav.run(Direction::Forward, &frees)?.then(|| nav.site()).transpose()
    }
}
