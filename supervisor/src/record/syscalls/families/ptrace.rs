//! A tracer's requests. The kernel gets only those about a thread outside the recording.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use linux_raw_sys::elf_uapi::{NT_PRFPREG, NT_PRSTATUS, NT_X86_XSTATE};
use linux_raw_sys::errno::{EIO, EPERM};
use linux_raw_sys::general::{_NSIG, CAP_SYS_PTRACE};
use linux_raw_sys::ptrace::*;
use rrpage::layout::RESERVED;
use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::{Addr, Registers, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::plain::{Undescribed, give, refuse};
use crate::procfs::ProcDir;
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{Thread, Threads, Turn};
use crate::record::ptrace::{Cause, Mode, Stop, Tracee, Tracers};
use crate::record::syscalls::family::{Family, Verdict};
use crate::sys::ptrace::{
    self as kernel, Command, Item, PTRACE_GETFPREGS, PTRACE_GETREGS, PTRACE_SETFPREGS,
    PTRACE_SETREGS,
};
use crate::tracee::{ExtendedState, Signal, SignalInfo, Task};

const FXSAVE_SIZE: usize = 512;
/// Where `struct user` has the debug registers, which end it.
const DEBUG_REGISTERS: std::ops::Range<u64> = 848..912;
/// The program's filters have no say in its tracees' stops.
const OPTIONS: u32 = PTRACE_O_MASK & !(PTRACE_O_TRACESECCOMP | PTRACE_O_SUSPEND_SECCOMP);
/// The bits of `eflags` that the kernel lets a tracer change.
const OPEN_FLAGS: u64 = 0x5_4dd5;

pub struct Ptrace {
    pub threads: Rc<Threads>,
    pub journal: Rc<Journal>,
    pub tracers: Rc<Tracers>,
    pub outside: Undescribed,
    /// Not while the branch counter needs one.
    pub lends_debug_registers: bool,
}

impl Family for Ptrace {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (caller, request, tid) = (&turn.thread(), call.args[0] as u32, call.args[1] as i32);
        let verdict = if request == PTRACE_TRACEME {
            self.trace_me(caller, call)
        } else if let Some(tracee) = self.tracers.find(caller, tid)
            && !matches!(request, PTRACE_ATTACH | PTRACE_SEIZE)
        {
            let thread = tracee.borrow().thread.upgrade();
            thread.ok_or(Errno::SRCH.into()).and_then(|it| self.answer(caller, call, &tracee, &it))
        } else if let Some(target) = self.threads.known_as(caller, tid)? {
            self.attach(turn, call, &target)
        } else if ProcDir(tid).thread_group().is_ok_and(|pid| pid == ProcDir::own().0)
            && caller.task().proc().namespace_depth()? <= 1
        {
            Err(Errno::PERM.into())
        } else {
            return self.outside.before(turn, call);
        };
        // The tracee may have been killed, which is the tracer's to hear.
        match verdict.map_err(|error| (Errno::from_io_error(&error), error)) {
            Ok(verdict) => Ok(verdict),
            Err((Some(errno), _)) if !turn.is_exiting() => {
                let errno = if errno == Errno::NOENT { Errno::SRCH } else { errno };
                Ok(Verdict::fail(errno.raw_os_error() as u32))
            }
            Err((_, error)) => Err(error.into()),
        }
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        self.outside.after(turn, call, result)
    }
}

impl Ptrace {
    fn trace_me(&self, caller: &Rc<Thread>, call: &Call) -> io::Result<Verdict> {
        let parents = self.threads.of_pid(caller.task().parent()?);
        let child = Task(caller.process.pid);
        let is_maker = |it: &&Rc<Thread>| it.task().children().is_ok_and(|it| it.contains(&child));
        let Some(parent) = parents.iter().find(is_maker).or(parents.first()) else {
            return Ok(refuse(&self.journal, call, EPERM, "its parent is not being recorded"));
        };
        if caller.is_traced() {
            return Err(Errno::PERM.into());
        }
        if !caller.is_in(&parent.group()) {
            return Ok(Verdict::Join(parent.group()));
        }
        self.tracers.attach(parent, caller).map(|_| Verdict::Return(0))
    }

    fn attach(&self, turn: &mut Turn, call: &Call, target: &Rc<Thread>) -> io::Result<Verdict> {
        let (caller, [request, tid, address, options, ..]) = (&turn.thread(), call.args);
        let is_seized = request as u32 == PTRACE_SEIZE;
        if !is_seized && request as u32 != PTRACE_ATTACH {
            return Err(Errno::SRCH.into());
        }
        if is_seized && (address != 0 || options & !u64::from(OPTIONS) != 0) {
            return Err(Errno::IO.into());
        }
        if target.is_traced() || target.process == caller.process || !may_attach(turn, target, tid)?
        {
            return Err(Errno::PERM.into());
        }
        if !caller.is_in(&target.group()) {
            return Ok(Verdict::Join(target.group()));
        }
        let tracee = self.tracers.attach(caller, target)?;
        let mut tracee = tracee.borrow_mut();
        if is_seized {
            (tracee.is_seized, tracee.options) = (true, options as u32);
        } else {
            self.tracers.interrupt(&mut tracee);
        }
        Ok(Verdict::Return(0))
    }

    fn answer(
        &self,
        caller: &Thread,
        call: &Call,
        shared: &Rc<RefCell<Tracee>>,
        target: &Thread,
    ) -> io::Result<Verdict> {
        let (request, [_, _, address, data, ..]) = (call.args[0] as u32, call.args);
        let mut tracee = shared.borrow_mut();
        let is_job_stop = matches!(tracee.stop, Some(Stop { cause: Cause::Job(_), .. }));
        let mode = match request {
            PTRACE_KILL => return target.task().send(Signal::SIGKILL).map(|()| Verdict::Return(0)),
            PTRACE_INTERRUPT if tracee.is_seized => {
                self.tracers.interrupt(&mut tracee);
                return Ok(Verdict::Return(0));
            }
            PTRACE_INTERRUPT => return Err(Errno::IO.into()),
            _ if tracee.stop.is_none() => return Err(Errno::SRCH.into()),
            PTRACE_CONT => Mode::Continue,
            PTRACE_SYSCALL => Mode::Syscall,
            PTRACE_SINGLESTEP => Mode::Step,
            PTRACE_DETACH => Mode::Detached,
            PTRACE_LISTEN if tracee.is_seized && is_job_stop => Mode::Listen,
            PTRACE_LISTEN => return Err(Errno::IO.into()),
            PTRACE_SETOPTIONS if data & !u64::from(OPTIONS) != 0 => return Err(Errno::INVAL.into()),
            PTRACE_SETOPTIONS => {
                tracee.options = data as u32;
                return Ok(Verdict::Return(0));
            }
            PTRACE_POKETEXT | PTRACE_POKEDATA => return self.poke(caller, target, address, data),
            _ => return self.access(caller, call, &mut tracee, target).map(Verdict::Return),
        };
        if data > u64::from(_NSIG) {
            return Err(Errno::IO.into());
        }
        drop(tracee);
        self.tracers.resume(shared, mode, Signal(data as u8));
        Ok(Verdict::Return(0))
    }

    fn poke(&self, caller: &Thread, target: &Thread, at: u64, word: u64) -> io::Result<Verdict> {
        let span = Span { start: Addr(at), length: 8 };
        if !caller.is_in(&target.group()) {
            return Ok(Verdict::Join(target.group()));
        }
        // A write that failed halfway would be missing from the trace.
        if span.overlaps(RESERVED) || target.space().memory.peek(span.start, &mut [0; 8]) != 8 {
            return Err(Errno::IO.into());
        }
        self.tracers.poke(target, span.start, word.as_bytes()).map_err(|_| Errno::IO)?;
        Ok(Verdict::Return(0))
    }

    /// Where there is none to be had, a debugger falls back or says so.
    fn set_debug_register(&self, target: &Thread, offset: u64, value: u64) -> io::Result<()> {
        // Only the resume flag gets a thread past such a breakpoint, and a thread at rest has lost that.
        let breaks_on_code =
            |slot: u32| value >> (2 * slot) & 3 != 0 && value >> (16 + 4 * slot) & 3 == 0;
        let is_control = offset == DEBUG_REGISTERS.end - 8;
        if !self.lends_debug_registers || is_control && (0..4).any(breaks_on_code) {
            return if value == 0 { Ok(()) } else { Err(Errno::NOSPC.into()) };
        }
        kernel::command(Command::PokeUser, target.task().0, offset as usize, value as usize)
    }

    /// The requests that read or change a stop.
    fn access(
        &self,
        caller: &Thread,
        call: &Call,
        tracee: &mut Tracee,
        target: &Thread,
    ) -> io::Result<i64> {
        let (request, address, data) = (call.args[0] as u32, call.args[2], Addr(call.args[3]));
        let (options, is_seized) = (tracee.options, tracee.is_seized);
        let stop = tracee.stop.as_mut().ok_or(Errno::SRCH)?;
        let give = |at, bytes: &[u8]| give(&self.journal, caller, at, bytes);
        let take = |at, length: usize| {
            let mut bytes = vec![0; length.min(ExtendedState::MAX_SIZE)];
            caller.task().read(at, &mut bytes).map(|()| bytes)
        };
        let is_user_word = address.is_multiple_of(8) && address < DEBUG_REGISTERS.end;
        let is_debug_register = is_user_word && DEBUG_REGISTERS.contains(&address);
        let (word, mut general) =
            (address as usize..address.saturating_add(8) as usize, stop.registers);
        match request {
            PTRACE_PEEKTEXT | PTRACE_PEEKDATA => {
                let mut bytes = [0; 8];
                if target.space().memory.peek(Addr(address), &mut bytes) != bytes.len() {
                    return Err(Errno::IO.into());
                }
                give(data, &bytes)?;
            }
            PTRACE_PEEKUSR if is_debug_register => {
                let mut bytes = [0; 8];
                if self.lends_debug_registers {
                    kernel::get(Item::UserWord(address as usize), target.task().0, &mut bytes)?;
                }
                give(data, &bytes)?;
            }
            PTRACE_PEEKUSR if is_user_word => {
                give(data, general.as_bytes().get(word).unwrap_or(&[0; 8]))?;
            }
            PTRACE_POKEUSR if is_debug_register => {
                self.set_debug_register(target, address, data.0)?
            }
            PTRACE_POKEUSR if is_user_word => {
                let place = general.as_mut_bytes().get_mut(word).ok_or(Errno::IO)?;
                place.copy_from_slice(data.0.as_bytes());
                set_registers(stop, target, NT_PRSTATUS, general.as_bytes())?;
            }
            PTRACE_GETREGS => give(data, general.as_bytes())?,
            PTRACE_GETFPREGS => give(data, &registers(stop, target, NT_PRFPREG)?)?,
            PTRACE_SETREGS => {
                set_registers(stop, target, NT_PRSTATUS, &take(data, size_of::<Registers>())?)?;
            }
            PTRACE_SETFPREGS => set_registers(stop, target, NT_PRFPREG, &take(data, FXSAVE_SIZE)?)?,
            PTRACE_GETREGSET | PTRACE_SETREGSET => {
                let [buffer, room]: [u64; 2] = caller.task().read_value(data)?;
                let mut bytes = registers(stop, target, address as u32)?;
                bytes.truncate(room as usize);
                if request == PTRACE_GETREGSET {
                    give(Addr(buffer), &bytes)?;
                } else {
                    set_registers(stop, target, address as u32, &take(Addr(buffer), bytes.len())?)?;
                }
                give(data + 8, bytes.len().as_bytes())?;
            }
            PTRACE_GETSIGINFO => {
                let code = stop.code(options, is_seized);
                let info = match stop.cause {
                    Cause::Signal(info) | Cause::Notice(info) => info,
                    Cause::Job(_) if !is_seized => return Err(Errno::INVAL.into()),
                    _ => SignalInfo::new(Signal(code as u8 & 0x7f), code),
                };
                give(data, &info.0)?;
            }
            PTRACE_SETSIGINFO => {
                let new = SignalInfo(caller.task().read_value(data)?);
                if let Cause::Signal(info) | Cause::Notice(info) = &mut stop.cause {
                    *info = new;
                }
            }
            PTRACE_GETEVENTMSG => {
                let message = match stop.cause {
                    Cause::Event(_, message) => message,
                    Cause::Entry => PTRACE_EVENTMSG_SYSCALL_ENTRY.into(),
                    Cause::Exit => PTRACE_EVENTMSG_SYSCALL_EXIT.into(),
                    _ => 0,
                };
                give(data, message.as_bytes())?;
            }
            PTRACE_GET_SYSCALL_INFO => {
                let info = syscall_info(stop, options);
                give(data, &info[..info.len().min(address as usize)])?;
                return Ok(info.len() as i64);
            }
            _ => {
                refuse(&self.journal, call, EIO, &format!("request {request:#x} is not emulated"));
                return Err(Errno::IO.into());
            }
        }
        Ok(0)
    }
}

/// Asks the kernel, by a call that needs the same rights as attaching does.
fn may_attach(turn: &mut Turn, target: &Thread, tid: u64) -> io::Result<bool> {
    let spare = turn.thread().slot.spare();
    turn.write(spare, [spare.0 + 32, 1, 0, 1].as_bytes())?;
    let read = turn.inject(Sysno::process_vm_readv, &[tid, spare.0, 1, spare.0 + 16, 1, 0]);
    let is_open = target.undo.process().is_dumpable() || turn.has_capability(CAP_SYS_PTRACE)?;
    Ok(is_open && matches!(refusable(read)?, Ok(_) | Err(Errno::FAULT)))
}

fn registers(stop: &Stop, target: &Thread, set: u32) -> io::Result<Vec<u8>> {
    match (set, &stop.vectors) {
        (NT_PRSTATUS, _) => Ok(stop.registers.as_bytes().into()),
        (NT_PRFPREG, Some(state)) => Ok(state.area()[..FXSAVE_SIZE].into()),
        (NT_X86_XSTATE, Some(state)) => Ok(state.area().into()),
        _ => target.task().register_set(set),
    }
}

/// The kernel checks them and merges them with the rest, and then gets the thread's own back.
fn set_vectors(stop: &mut Stop, target: &Thread, set: u32, bytes: &[u8]) -> io::Result<()> {
    let write = |set, bytes: &[u8]| kernel::set_register_set(set, target.task().0, bytes);
    let own = target.task().register_set(NT_X86_XSTATE)?;
    let merged = write(NT_X86_XSTATE, &registers(stop, target, NT_X86_XSTATE)?)
        .and_then(|()| write(set, bytes))
        .and_then(|()| target.task().register_set(NT_X86_XSTATE));
    write(NT_X86_XSTATE, &own)?;
    stop.vectors = Some(ExtendedState::from_area(merged?));
    Ok(())
}

fn set_registers(stop: &mut Stop, target: &Thread, set: u32, bytes: &[u8]) -> io::Result<()> {
    if matches!(set, NT_PRFPREG | NT_X86_XSTATE) {
        return set_vectors(stop, target, set, bytes);
    }
    let whole = [bytes, stop.registers.as_bytes().get(bytes.len()..).unwrap_or_default()].concat();
    let new = Registers::read_from_bytes(&whole).ok().filter(|_| set == NT_PRSTATUS);
    let new = new.ok_or(Errno::INVAL)?;
    // The kernel gets these only later, when it is too late to refuse them.
    let Registers { cs, ss, ds, es, fs, gs, .. } = stop.registers;
    if new != (Registers { cs, ss, ds, es, fs, gs, ..new })
        || new.fs_base.max(new.gs_base) >> 47 != 0
    {
        return Err(Errno::IO.into());
    }
    let eflags = new.eflags & OPEN_FLAGS | stop.registers.eflags & !OPEN_FLAGS;
    stop.registers = Registers { eflags, ..new };
    Ok(())
}

/// The kernel's `ptrace_syscall_info`, as far as the kind of stop fills it.
fn syscall_info(stop: &Stop, options: u32) -> Vec<u8> {
    let (registers, is_marked) = (&stop.registers, options & PTRACE_O_TRACESYSGOOD != 0);
    let (kind, rest) = match stop.cause {
        Cause::Entry if is_marked => {
            let call =
                [registers.orig_rax.as_bytes(), registers.syscall_args().as_bytes()].concat();
            (PTRACE_SYSCALL_INFO_ENTRY, call)
        }
        Cause::Exit if is_marked => {
            let is_error = (-4095..0).contains(&(registers.rax as i64));
            (PTRACE_SYSCALL_INFO_EXIT, [registers.rax.as_bytes(), &[is_error.into()]].concat())
        }
        _ => (PTRACE_SYSCALL_INFO_NONE, Vec::new()),
    };
    let place = [registers.rip, registers.rsp];
    [[kind, AUDIT_ARCH_X86_64].as_bytes(), place.as_bytes(), &rest].concat()
}
