//! What each thread of a hung process waits for, and who has it.

use std::collections::btree_map::{BTreeMap, Entry};

use anyhow::Result;
use iced_x86::{InstructionInfoFactory, Register};
use linux_raw_sys::general::{
    FUTEX_CMD_MASK, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_WAIT, FUTEX_WAIT_BITSET,
};
use syscalls::Sysno;
use trace_format::{Addr, Span};

use super::descriptors::describe_input;
use super::holders::Lock;
use super::navigator::Navigator;
use super::place::Place;
use super::report::{Frame, Hex, Site, Wait, WaitKind};
use super::survey::{Activity, Called, Mark};

/// A loop is looked for in no more instructions than this.
const LONGEST_LAP: usize = 3000;
/// The program's own line in a loop is looked for among this many calls.
const LOOP_DEPTH: usize = 8;

/// Tells of each thread of the process that is marked.
pub fn examine(nav: &mut Navigator, end: Mark, tell: &mut dyn FnMut(Wait)) -> Result<()> {
    nav.visit(end)?;
    let (threads, here) = (nav.debugger.threads(), nav.spot()?);
    let tids: Vec<_> = threads.iter().map(|thread| thread.tid).collect();
    let mut holders = BTreeMap::new();
    for thread in threads {
        nav.return_to(&here)?;
        nav.thread = thread.id;
        let mut wait = Wait {
            waits_for: WaitKind::Runnable,
            address: None,
            symbol: None,
            input: None,
            blocked_by: None,
            holder: None,
            holder_has_exited: false,
            lap: Vec::new(),
            site: nav.site()?,
        };
        match nav.survey.threads.get(&thread.id).map(|life| life.last).unwrap_or_default() {
            Activity::Waiting(call) if is_futex_wait(&call) => {
                wait.site.event = call.mark.event;
                in_futex(nav, &call, &tids, &mut holders, &mut wait)?;
            }
            Activity::Waiting(call) | Activity::Returned(call)
                if call.sysno() == Some(Sysno::sched_yield) =>
            {
                in_loop(nav, &mut wait)?;
            }
            Activity::Waiting(call) => {
                (wait.waits_for, wait.site.event) = (WaitKind::Syscall, call.mark.event);
                wait.input = Some(describe_input(nav, &call)?);
            }
            Activity::Running => in_loop(nav, &mut wait)?,
            Activity::Returned(_) | Activity::Nothing => {}
        }
        tell(wait);
    }
    Ok(())
}

fn is_futex_wait(call: &Called) -> bool {
    let command = call.args[1] as u32 & FUTEX_CMD_MASK as u32;
    call.sysno() == Some(Sysno::futex)
        && [FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_LOCK_PI, FUTEX_LOCK_PI2].contains(&command)
}

/// The names of the library's functions in which a thread waits, in lower case.
fn library_functions(site: &Site) -> Vec<String> {
    let library = &site.backtrace[..site.own_depth()];
    library.iter().filter_map(|frame| Some(frame.function.as_ref()?.to_lowercase())).collect()
}

/// The kernel does not know what a futex is for, but the library functions that wait on it do.
fn kind_of(names: &[String]) -> WaitKind {
    let has =
        |words: &[&str]| names.iter().any(|name| words.iter().any(|word| name.contains(word)));
    if has(&["cond_wait", "cond_timedwait", "cond_clockwait", "condvar"])
        && !has(&["mutex_cond_lock", "lock_contended"])
    {
        WaitKind::Condition
    } else if has(&["rwlock"]) {
        WaitKind::Rwlock
    } else if has(&["mutex", "lll_lock_wait"]) {
        WaitKind::Mutex
    } else {
        WaitKind::Futex
    }
}

fn in_futex(
    nav: &mut Navigator,
    call: &Called,
    tids: &[i32],
    holders: &mut BTreeMap<Addr, Option<Site>>,
    wait: &mut Wait,
) -> Result<()> {
    let (word, expected) = (Addr(call.args[0]), call.args[2] as i32);
    (wait.address, wait.symbol) = (Some(Hex(word.0)), nav.space().variable_at(word));
    let functions = library_functions(&wait.site);
    wait.waits_for = kind_of(&functions);
    // musl's `pthread_join` waits on a word that follows the thread's id.
    let is_join = functions.iter().any(|name| name == "pthread_join");
    let joined = nav.read(Place::memory(word - 8, 4))?.map(|tid| tid as i32).filter(|_| is_join);
    match wait.waits_for {
        // The kernel clears a thread's id from this word when the thread ends.
        WaitKind::Futex if tids.contains(&expected) => {
            (wait.waits_for, wait.blocked_by) = (WaitKind::Join, Some(expected))
        }
        WaitKind::Futex if joined.is_some_and(|tid| tids.contains(&tid)) => {
            (wait.waits_for, wait.blocked_by) = (WaitKind::Join, joined)
        }
        WaitKind::Mutex | WaitKind::Rwlock => {
            let lock = match wait.waits_for {
                WaitKind::Mutex => Lock::mutex(word),
                _ => Lock::rwlock(nav, call, &functions)?,
            };
            if let Entry::Vacant(unknown) = holders.entry(lock.word) {
                unknown.insert(lock.go_to_taking(nav)?);
            }
            wait.holder = holders[&lock.word].clone();
            wait.blocked_by = wait.holder.as_ref().map(|holder| holder.thread);
            wait.holder_has_exited = wait
                .holder
                .as_ref()
                .is_some_and(|it| it.pid == wait.site.pid && !tids.contains(&it.thread));
        }
        _ => {}
    }
    Ok(())
}

/// Steps a throwaway copy of the thread until it has passed one instruction twice at the same depth.
/// The replay itself may have no lap to show, since it stops at the first that has the last one's state.
fn in_loop(nav: &mut Navigator, wait: &mut Wait) -> Result<()> {
    let (mut passed, mut reads, space) = (Vec::new(), Vec::new(), nav.space());
    let lap = nav.in_copy(|nav| {
        while passed.len() < LONGEST_LAP {
            let registers = nav.registers()?;
            let place = (registers.rip, registers.rsp);
            if let Some(start) = passed.iter().position(|(earlier, _)| *earlier == place) {
                return Ok(Some(start));
            }
            passed.push((place, nav.stack(&space, LOOP_DEPTH)?));
            reads.push(shared_operand(nav)?);
            if !nav.step_copy()? {
                break;
            }
        }
        Ok(None)
    })?;
    let Some(start) = lap else { return Ok(()) };
    wait.waits_for = WaitKind::Spinning;
    let is_same =
        |a: &Frame, b: &Frame| (&a.function, &a.file, a.line) == (&b.function, &b.file, b.line);
    for (_, stack) in passed.drain(start..) {
        let frames: Vec<_> = stack.into_iter().flat_map(|it| nav.code.frames(&space, it)).collect();
        let frame = frames.iter().find(|frame| !frame.runtime).or(frames.first());
        wait.lap
            .extend(frame.filter(|it| !wait.lap.iter().any(|listed| is_same(listed, it))).cloned());
    }
    let mut addresses: Vec<_> = reads.drain(start..).flatten().collect();
    addresses.dedup();
    if let [address] = addresses[..] {
        (wait.address, wait.symbol) = (Some(Hex(address.0)), space.variable_at(address));
    }
    Ok(())
}

/// The memory that the next instruction touches, unless that is in its frame or is a jump's target.
fn shared_operand(nav: &Navigator) -> Result<Option<Addr>> {
    let (Some(instruction), state) = (nav.instruction()?, nav.state()?) else { return Ok(None) };
    let frame = Span { start: Addr(state.registers.rsp) - 128, length: 1 << 16 };
    let mut factory = InstructionInfoFactory::new();
    let operands =
        factory.info(&instruction).used_memory().iter().filter(|it| it.segment() != Register::FS);
    let mut addresses =
        operands.filter_map(|it| it.virtual_address(0, |register, _, _| state.term(register)));
    let is_jump = instruction.is_call_near_indirect() || instruction.is_jmp_near_indirect();
    Ok(addresses.find(|address| !frame.contains(Addr(*address)) && !is_jump).map(Addr))
}

/// The rings among threads that each wait for at most one other. Each starts at its lowest id.
pub fn cycles(blocked_by: &BTreeMap<i32, i32>) -> Vec<Vec<i32>> {
    let ring = |&first: &i32| {
        let mut ring = vec![first];
        loop {
            match *blocked_by.get(ring.last()?)? {
                next if next == first => return Some(ring),
                next if next < first || ring.contains(&next) => return None,
                next => ring.push(next),
            }
        }
    };
    blocked_by.keys().filter_map(ring).collect()
}
