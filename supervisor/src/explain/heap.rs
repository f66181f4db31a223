//! The history of the heap blocks that a chain passes through, and what was wrong with their use.
//!
//! An address alone cannot show a mistake: a block that has been freed and allocated again is
//! someone's to use. So for each access, the search also follows the *pointer* back to the allocation
//! that it came from, and compares that with the block which held the address at the time.

use anyhow::Result;
use iced_x86::{Instruction, InstructionInfoFactory, Register};
use trace_format::Addr;

use super::allocator::{Allocation, Allocator, Function};
use super::descriptors::go_to_sender;
use super::flow::Flow;
use super::navigator::{DEEPEST_STACK, Navigator, Spot};
use super::place::Place;
use super::report::{Block, BlockEvent, BlockEventKind, Hex, Problem, Site};
use super::survey::Called;
use super::writers::{self, Writer};

/// A value that is further than this from an address is no pointer that leads to it.
const FURTHEST_POINTER: u64 = 1 << 26;
/// A pointer is followed through no more places than this.
const MOST_WRITERS: usize = 300;

/// A moment at which a thread is about to touch an address.
pub struct Access {
    spot: Spot,
    address: Addr,
    /// The register with the pointer that it goes through.
    pointer: Option<Register>,
}

/// One stay of a value in memory.
pub struct Passage {
    pub load: Access,
    pub store: Option<Access>,
}

fn is_near(pointer: u64, address: Addr) -> bool {
    pointer.abs_diff(address.0) < FURTHEST_POINTER
}

impl Access {
    pub fn new(nav: &mut Navigator, address: Addr, pointer: Option<Register>) -> Result<Self> {
        Ok(Self { spot: nav.spot()?, address, pointer })
    }

    /// It is `None` for the thread's stack, for global variables and for files.
    pub fn if_on_heap(
        nav: &mut Navigator,
        address: Addr,
        by: Option<&Instruction>,
    ) -> Result<Option<Self>> {
        let (space, state) = (nav.space(), nav.state()?);
        let (rsp, control_block) = (Addr(state.registers.rsp), Addr(state.registers.fs_base));
        // A thread's stack ends at its control block, and the heap may follow in the same mapping.
        let is_on_stack = space.mapping_at(rsp).is_some_and(|stack| {
            stack.range.contains(address) && !(rsp..address).contains(&control_block)
        });
        if space.is_static(address) || is_on_stack {
            return Ok(None);
        }
        let mut factory = InstructionInfoFactory::new();
        let operands = by.map(|it| factory.info(it).used_memory()).unwrap_or_default();
        // Of a string instruction's two operands, the one that starts nearest below the address has it.
        let operand = operands.iter().min_by_key(|operand| {
            let start = operand.virtual_address(0, |register, _, _| state.term(register));
            start.map_or(u64::MAX, |start| address - Addr(start))
        });
        let mut terms = operand.into_iter().flat_map(|operand| [operand.base(), operand.index()]);
        let pointer = terms
            .find(|it| it.is_gpr64() && state.term(*it).is_some_and(|it| is_near(it, address)));
        Self::new(nav, address, pointer).map(Some)
    }

    /// For a write by the kernel, in a call that the thread has just entered.
    pub fn through_argument_of(self, call: &Called) -> Self {
        use Register::*;
        let arguments = [RDI, RSI, RDX, R10, R8, R9].into_iter().zip(call.args);
        let below = arguments.filter(|(_, it)| *it <= self.address.0 && is_near(*it, self.address));
        Self {
            pointer: below.max_by_key(|(_, value)| *value).map(|(register, _)| register),
            ..self
        }
    }
}

fn event(kind: BlockEventKind, allocation: &Allocation, site: &Site) -> BlockEvent {
    let (start, size) = (Hex(allocation.block.start.0), allocation.block.length);
    BlockEvent { kind, start, size, site: site.clone() }
}

fn block(address: Addr, allocation: &Allocation) -> Block {
    let first = event(BlockEventKind::Allocated, allocation, &allocation.site);
    let (start, size) = (first.start, first.size);
    Block {
        address: Hex(address.0),
        start,
        size,
        problem: None,
        history: vec![first],
        access: None,
    }
}

/// What is known of one access.
struct Verdict {
    /// The last allocation of the address before it.
    holder: Option<Allocation>,
    mistake: Option<Block>,
    /// The allocator's function, if that made the access.
    within: Option<Function>,
    site: Site,
}

pub struct Heap<'a>(pub &'a Allocator);

impl Heap<'_> {
    /// The block that a value stayed in, if it was one.
    pub fn history(&self, nav: &mut Navigator, passage: &Passage) -> Result<Option<Block>> {
        let (address, load) = (passage.load.address, self.judge(nav, &passage.load)?);
        let store = passage.store.as_ref().filter(|_| load.mistake.is_none());
        let store = store.map(|store| self.judge(nav, store)).transpose()?;
        let (Some(mut store), None) = (store, &load.mistake) else {
            return Ok(load.mistake.or(load.holder.map(|holder| block(address, &holder))));
        };
        let (None, Some(holder)) = (&store.mistake, &load.holder) else {
            return Ok(store.mistake.take());
        };
        let unwritten = |block| Block {
            problem: Some(Problem::Uninitialized),
            access: Some(load.site.clone()),
            ..block
        };
        Ok(Some(match (store.within, &store.holder) {
            _ if load.within.is_some() => block(address, holder),
            (None | Some(Function::Free), Some(former))
                if !former.is(holder) && holder.resized.is_none() =>
            {
                self.reuse(nav, address, former, holder)?.map_or(block(address, holder), unwritten)
            }
            _ => block(address, holder),
        }))
    }

    /// The history of the block that a thread is about to free, and whether the pointer is its start.
    pub fn freeing(&self, nav: &mut Navigator, pointer: Addr) -> Result<(Option<Block>, bool)> {
        let access = Access::new(nav, pointer, Some(Register::RDI))?;
        let Verdict { holder, mut mistake, .. } = self.judge_use(nav, &access, None)?;
        if let Some(problem @ Problem::UseAfterFree) =
            mistake.as_mut().and_then(|it| it.problem.as_mut())
        {
            *problem = Problem::DoubleFree;
        }
        let is_valid =
            mistake.is_none() && holder.as_ref().is_some_and(|it| it.block.start == pointer);
        Ok((mistake.or(holder.map(|holder| block(pointer, &holder))), is_valid))
    }

    fn judge(&self, nav: &mut Navigator, access: &Access) -> Result<Verdict> {
        nav.return_to(&access.spot)?;
        let space = nav.space();
        let within =
            self.0.call_on(&nav.stack(&space, DEEPEST_STACK)?).map(|(_, function)| function);
        self.judge_use(nav, access, within)
    }

    fn judge_use(
        &self,
        nav: &mut Navigator,
        access: &Access,
        within: Option<Function>,
    ) -> Result<Verdict> {
        let (address, site) = (access.address, nav.site()?);
        let holder = self.0.last_allocation(nav, address)?;
        // An allocator may touch what is free, and what lies between blocks.
        let mistake =
            if within.is_some() { None } else { self.mistake(nav, access, holder.as_ref())? };
        let mistake = mistake.map(|block| Block { access: Some(site.clone()), ..block });
        Ok(Verdict { holder, mistake, within, site })
    }

    fn mistake(
        &self,
        nav: &mut Navigator,
        access: &Access,
        holder: Option<&Allocation>,
    ) -> Result<Option<Block>> {
        let address = access.address;
        nav.return_to(&access.spot)?;
        let source = match access.pointer {
            Some(pointer) => self.source_of(nav, Place::register(pointer), address)?,
            None => None,
        };
        if let Some(source) = &source {
            // `realloc` can leave a block where it is, so that older pointers still work.
            let is_resized = holder.is_some_and(|it| {
                it.block.start == source.block.start && it.resized == Some(it.block.start)
            });
            if !source.block.contains(address) && !is_resized {
                let mut overflow =
                    Block { problem: Some(Problem::Overflow), ..block(address, source) };
                if let Some(holder) = holder {
                    nav.return_to(&access.spot)?;
                    let is_live = self.0.last_free(nav, holder.block.start)?.is_none();
                    overflow.history.extend(
                        is_live.then(|| {
                            event(BlockEventKind::NeighbourAllocated, holder, &holder.site)
                        }),
                    );
                }
                return Ok(Some(overflow));
            }
            if let Some(holder) = holder.filter(|holder| !holder.is(source) && !is_resized) {
                let reuse = self.reuse(nav, address, source, holder)?;
                return Ok(
                    reuse.map(|block| Block { problem: Some(Problem::UseAfterFree), ..block })
                );
            }
        }
        let Some(holder) = holder else { return Ok(None) };
        nav.return_to(&access.spot)?;
        Ok(self.0.last_free(nav, holder.block.start)?.map(|site| {
            let mut freed =
                Block { problem: Some(Problem::UseAfterFree), ..block(address, holder) };
            freed.history.push(event(BlockEventKind::Freed, holder, &site));
            freed
        }))
    }

    /// The history of an address that one block held, and later another.
    fn reuse(
        &self,
        nav: &mut Navigator,
        address: Addr,
        former: &Allocation,
        later: &Allocation,
    ) -> Result<Option<Block>> {
        let freed = self.0.first_free(nav, former)?.filter(|site| site.event <= later.site.event);
        Ok(freed.map(|site| {
            let mut block = block(address, former);
            block.history.push(event(BlockEventKind::Freed, former, &site));
            block.history.push(event(BlockEventKind::AllocatedAgain, later, &later.site));
            block
        }))
    }

    /// The allocation that a pointer came from. Where it cannot be followed that far, it is the block
    /// that the pointer led into at the earliest moment to which it can.
    fn source_of(
        &self,
        nav: &mut Navigator,
        mut place: Place,
        address: Addr,
    ) -> Result<Option<Allocation>> {
        let Some(mut pointer) = nav.read(place)? else { return Ok(None) };
        for _ in 0..MOST_WRITERS {
            let sources = match writers::last(nav, self.0, place, pointer)? {
                Writer::Allocator => return self.0.returning(nav),
                Writer::Instruction(_, write) => match write.flow {
                    Flow::Copy(source) => vec![source],
                    Flow::Computed(sources) => sources,
                    _ => break,
                },
                Writer::Moved(place) => vec![place],
                Writer::Syscall(call, part) => {
                    go_to_sender(nav, &call, part, pointer)?.into_iter().collect()
                }
                // The search has gone back past any allocation.
                Writer::Nothing(_) | Writer::Lost(_) => return Ok(None),
            };
            let state = nav.state()?;
            let values =
                sources.into_iter().filter_map(|source| Some((source, state.read(source)?)));
            let near: Vec<_> = values
                .filter(|(source, value)| source.size == 8 && is_near(*value, address))
                .collect();
            let [only] = near[..] else { break };
            (place, pointer) = only;
        }
        self.0.last_allocation(nav, Addr(pointer))
    }
}
