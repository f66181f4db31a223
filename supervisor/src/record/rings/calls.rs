//! The syscalls that concern a ring: what the kernel gets in their place, and what the program gets back.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::{fs, io};

use linux_raw_sys::errno::{EFAULT, EINTR, ENOSYS};
use linux_raw_sys::general::{
    __NR_io_setup, __NR_io_uring_enter, __NR_io_uring_setup, MAP_ANONYMOUS, PROT_EXEC, PROT_READ,
    PROT_WRITE,
};
use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::syscalls::aio::IoEvent;
use trace_format::syscalls::uring::*;
use trace_format::{Addr, Span, Stream};
use zerocopy::{FromZeros, IntoBytes};

use super::aio::{Context, Staged};
use super::client::{Client, Shared};
use super::home::Caller;
use super::registered::Registered;
use super::registering::Registering;
use super::request::FileWrite;
use super::uring::{Handle, Uring};
use super::witness::Witness;
use crate::record::call::Call;
use crate::record::call::restart::{ERESTARTNOHAND, ERESTARTNOINTR, RESTART_CODES};
use crate::record::failure::refusable;
use crate::record::files::{self, FileId};
use crate::tracee::Task;

const KNOWN_SETUP_FLAGS: u32 =
    (2 * SETUP_HYBRID_IOPOLL - 1) & !(SETUP_NO_MMAP | SETUP_REGISTERED_FD_ONLY);
const KNOWN_FEATURES: u32 = (2 * FEAT_NO_IOWAIT - 1) & !(FEAT_RECVSEND_BUNDLE | FEAT_RW_ATTR);
/// How many nanoseconds the recorder itself waits for a write that the group has to wait for.
const SHORT_WAIT: u64 = 300_000;

/// What is kept for one thread.
#[derive(Default)]
pub struct Progress {
    call: Option<Under>,
    /// The result of a submission that has been made, for the call that is to return it, by its site.
    owed: Option<([u64; 3], i64)>,
    /// The rings that it has registered, by their indices.
    numbered: [Weak<RefCell<Uring>>; 16],
}

/// The call that is under way.
enum Under {
    Setup,
    Map(Shared<Uring>),
    Unmap,
    Enter(Shared<Uring>),
    Register(Shared<Uring>, Registering),
    Submit {
        context: Shared<Context>,
        staged: Vec<Staged>,
        tags: Vec<u64>,
        array: Span,
    },
    GetEvents {
        context: Shared<Context>,
        claimed: Vec<IoEvent>,
        room: Span,
        _taker: Rc<()>,
    },
    Destroy(Shared<Context>, #[allow(dead_code, reason = "it is only kept")] Rc<()>),
    /// The kernel's arguments are all that differs.
    Other,
}

impl Progress {
    pub fn is_in_call(&self) -> bool {
        self.call.is_some()
    }

    /// The part of the mirror that its call needs.
    pub fn busy(&self) -> Option<Span> {
        match self.call.as_ref()? {
            Under::Submit { array: span, .. } | Under::GetEvents { room: span, .. } => Some(*span),
            Under::Register(_, registering) => registering.busy,
            _ => None,
        }
    }

    /// For a call that the kernel has not got, or from which the thread will not return.
    pub fn abandon(&mut self, client: &Client) {
        self.owe(client, None);
        if let Some(Under::GetEvents { context, claimed, .. }) = self.call.take() {
            context.borrow_mut().put_back(&claimed);
        }
    }

    fn owe(&mut self, client: &Client, owed: Option<([u64; 3], i64)>) {
        client
            .owed_results
            .update(|it| it + u32::from(owed.is_some()) - u32::from(self.owed.is_some()));
        self.owed = owed;
    }

    pub fn staged_writes(&self) -> Vec<(u64, FileWrite)> {
        match &self.call {
            _ if self.owed.is_some() => Vec::new(),
            Some(Under::Enter(ring)) => ring.borrow_mut().unsubmitted_writes(),
            Some(Under::Submit { staged, .. }) => {
                staged.iter().filter_map(|it| Some((it.tag, it.request.write.clone()?))).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn note_stream(&mut self, tag: u64, stream: Stream) {
        let note = |write: &mut Option<FileWrite>| {
            write.iter_mut().for_each(|it| it.stream = Some(stream))
        };
        match &mut self.call {
            Some(Under::Enter(ring)) => {
                ring.borrow_mut().request(tag).into_iter().for_each(|it| note(&mut it.write))
            }
            Some(Under::Submit { staged, .. }) => staged
                .iter_mut()
                .filter(|it| it.tag == tag)
                .for_each(|it| note(&mut it.request.write)),
            _ => {}
        }
    }

    pub fn release(&mut self, witness: Option<&dyn Witness>) {
        match &mut self.call {
            Some(Under::Enter(ring)) if self.owed.is_none() => ring.borrow_mut().release(witness),
            Some(Under::Submit { context, staged, .. }) => {
                context.borrow_mut().release(std::mem::take(staged))
            }
            _ => {}
        }
    }

    pub fn has_ended_early(&self, task: Task, client: &Client, call: &Call, result: i64) -> bool {
        let [_, second, third, flags, ..] = call.kernel_args;
        if call.number != __NR_io_uring_enter {
            return matches!(self.call, Some(Under::GetEvents { .. }))
                && (1..second as i64).contains(&result);
        }
        let lacks_some = |ring: Shared<Uring>| {
            ring.borrow().ready() < ring.borrow().params.cq_entries.min(third as u32)
        };
        flags as u32 & ENTER_GETEVENTS != 0
            && result == i64::from(second as u32)
            && self.uring(task, client, entered(call)).is_some_and(lacks_some)
    }

    fn uring(&self, task: Task, client: &Client, handle: Handle) -> Option<Shared<Uring>> {
        if handle.is_registered {
            return self.numbered.get(handle.number as usize)?.upgrade();
        }
        match fs::metadata(files::link(task, handle.number)) {
            Ok(status) => client.uring(&|it| it.file == FileId::of(&status)),
            // Once the trace has ended, the process may have stopped being dumpable.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                client.uring(&|it| it.fd == handle.number)
            }
            Err(_) => None,
        }
    }
}

fn entered(call: &Call) -> Handle {
    Handle {
        number: call.args[0] as u32,
        is_registered: call.args[3] as u32 & ENTER_REGISTERED_RING != 0,
    }
}

fn site(call: &Call) -> [u64; 3] {
    [call.registers.rip, call.registers.rsp, call.number.into()]
}

pub struct RingCall<'a> {
    pub caller: Caller<'a>,
    pub client: &'a Client,
    pub progress: &'a mut Progress,
}

impl RingCall<'_> {
    pub fn makes_ring(call: &Call) -> bool {
        [__NR_io_setup, __NR_io_uring_setup].contains(&call.number)
    }

    fn uring(&self, handle: Handle) -> Option<Shared<Uring>> {
        self.progress.uring(self.caller.stopped.task(), self.client, handle)
    }

    pub fn enter(&mut self, call: &mut Call) -> io::Result<()> {
        let owed = self.progress.owed.filter(|(at, _)| *at == site(call));
        self.progress.abandon(self.client);
        self.progress.owe(self.client, owed);
        call.kernel_args = call.args;
        let [first, second, _, flags, fd, _] = call.args;
        self.progress.call = match Sysno::new(call.number as usize) {
            Some(Sysno::io_setup) => Some(Under::Setup),
            Some(Sysno::io_uring_setup) => {
                let flags = self.caller.home.read_value::<Params>(second).map_or(0, |it| it.flags);
                if flags & !KNOWN_SETUP_FLAGS != 0 && self.caller.witness.is_some() {
                    self.caller.warn_of_refusal(format_args!(
                        "io_uring with the flags {:#x}",
                        flags & !KNOWN_SETUP_FLAGS
                    ));
                    // The kernel says that this is invalid, unless it refuses all rings.
                    call.kernel_args[0] = 0;
                }
                Some(Under::Setup)
            }
            Some(Sysno::mmap) if flags as u32 & MAP_ANONYMOUS != 0 => None,
            Some(Sysno::mmap) => {
                self.uring(Handle { number: fd as u32, is_registered: false }).map(Under::Map)
            }
            Some(Sysno::munmap) => Some(Under::Unmap),
            Some(Sysno::io_uring_enter) => self.enter_uring(call)?,
            Some(Sysno::io_uring_register) => {
                let is_registered = second as u32 & REGISTER_USE_REGISTERED_RING != 0;
                let handle = Handle { number: first as u32, is_registered };
                let Some(ring) = self.uring(handle) else { return Ok(()) };
                let registering =
                    Registering::begin(&mut self.caller, &ring.borrow(), handle, call)?;
                Some(Under::Register(ring, registering))
            }
            _ => self.client.context(first).map(|it| self.enter_context(it, call)).transpose()?,
        };
        Ok(())
    }

    fn enter_uring(&mut self, call: &mut Call) -> io::Result<Option<Under>> {
        let Some(ring) = self.uring(entered(call)) else { return Ok(None) };
        if let Some((_, submitted)) = self.progress.owed {
            call.kernel_args[1] = 0;
            if submitted != i64::from(call.args[1] as u32) {
                call.kernel_args[3] &= !u64::from(ENTER_GETEVENTS);
            }
        } else if call.args[1] as u32 != 0 || ring.borrow().params.has(SETUP_SQPOLL) {
            ring.borrow_mut().stage(&mut self.caller, entered(call))?;
        }
        Ok(Some(Under::Enter(ring)))
    }

    fn enter_context(&mut self, context: Shared<Context>, call: &mut Call) -> io::Result<Under> {
        let ([_, second, third, fourth, ..], view) = (call.args, context.borrow().view);
        call.kernel_args[0] = view.real.0;
        Ok(match Sysno::new(call.number as usize) {
            Some(Sysno::io_submit) if self.progress.owed.is_some() => {
                call.kernel_args[1] = 0;
                Under::Other
            }
            Some(Sysno::io_submit) if second as i64 > 0 && self.caller.witness.is_some() => {
                let (pointers, staged) =
                    context.borrow_mut().stage(&mut self.caller, third, second)?;
                call.kernel_args[1] = pointers.len() as u64;
                call.kernel_args[2] = self.caller.expose_copy(third, pointers.as_bytes())?;
                let array = Span { start: Addr(third), length: 8 * pointers.len() as u64 };
                Under::Submit {
                    context,
                    tags: staged.iter().map(|it| it.tag).collect(),
                    staged,
                    array,
                }
            }
            Some(Sysno::io_getevents | Sysno::io_pgetevents)
                if (0..=third as i64).contains(&(second as i64)) =>
            {
                // A call may return fewer than it has room for.
                let most = third.min(1 << 20);
                let room = Span {
                    start: Addr(fourth),
                    length: most.saturating_mul(size_of::<IoEvent>() as u64),
                };
                call.kernel_args[3] = self.caller.expose(room)?;
                let viewer = self.caller.viewer(view);
                let claimed = context.borrow_mut().claim(viewer, most as usize);
                call.kernel_args[1] = second.min(most).saturating_sub(claimed.len() as u64);
                call.kernel_args[2] = most - claimed.len() as u64;
                let _taker = context.borrow().add_taker();
                Under::GetEvents { context, claimed, room, _taker }
            }
            Some(Sysno::io_destroy) => {
                let taker = context.borrow().add_taker();
                Under::Destroy(context, taker)
            }
            _ => Under::Other,
        })
    }

    pub fn submit_early(&mut self, call: &Call) -> io::Result<()> {
        let [first, count, third, flags, ..] = call.kernel_args;
        let submitted = if call.number == __NR_io_uring_enter {
            let flags = flags & u64::from(ENTER_SQ_WAKEUP | ENTER_REGISTERED_RING);
            self.caller.stopped.inject(Sysno::io_uring_enter, &[first, count, 0, flags])
        } else {
            self.caller.stopped.inject(Sysno::io_submit, &[first, count, third])
        };
        let result = refusable(submitted)?.map_or_else(negated, |count| count as i64);
        if let Some(Under::Submit { context, tags, .. }) = &self.progress.call {
            context.borrow_mut().withdraw(tags, result.max(0) as usize);
        }
        self.progress.owe(self.client, Some((site(call), result)));
        Ok(())
    }

    pub fn are_idle(&mut self, call: &Call, tags: &[u64]) -> io::Result<bool> {
        let ring = match &self.progress.call {
            Some(Under::Enter(ring)) => ring,
            Some(Under::Submit { context, .. }) => {
                return Ok(tags.iter().all(|it| context.borrow().is_idle(*it)));
            }
            _ => return Ok(true),
        };
        let are_idle = || tags.iter().all(|tag| ring.borrow().is_idle(*tag));
        if !are_idle() {
            // The kernel finishes most requests in the thread that made them, so that has to run.
            let argument =
                self.caller.spare(&|place| [0, 0, place + 32, 0, 0, SHORT_WAIT, 0, 0])?;
            let flags =
                call.args[3] as u32 & ENTER_REGISTERED_RING | ENTER_GETEVENTS | ENTER_EXT_ARG;
            let args =
                [call.args[0], 0, (ring.borrow().ready() + 1).into(), flags.into(), argument, 24];
            refusable(self.caller.stopped.inject(Sysno::io_uring_enter, &args))?.ok();
        }
        Ok(are_idle())
    }

    pub fn leave(&mut self, call: &Call, mut result: i64) -> io::Result<i64> {
        let [first, second, protection, .., offset] = call.args;
        let owed = self.progress.owed.filter(|(at, _)| *at == site(call)).map(|(_, result)| result);
        let is_resumed = call.has_ended_early || RESTART_CODES.contains(&result);
        match self.progress.call.take() {
            // The kernel was asked for nothing more, so the call had no wait that a signal could end.
            Some(Under::GetEvents { context, claimed, room, .. })
                if claimed.len() as u64 >= second.max(1) && is_resumed =>
            {
                let context = &mut context.borrow_mut();
                return Ok(self.return_events(context, claimed, room, result.max(0), false));
            }
            Some(Under::GetEvents { context, claimed, room, .. }) => {
                let context = &mut context.borrow_mut();
                result = self.return_events(context, claimed, room, result, is_resumed);
            }
            Some(Under::Submit { context, tags, .. }) => {
                context.borrow_mut().withdraw(&tags, result.max(0) as usize)
            }
            _ if result < 0 => {}
            Some(Under::Setup) if self.caller.witness.is_none() => {}
            Some(Under::Setup) if call.number == __NR_io_setup => self.add_context(Addr(second))?,
            Some(Under::Setup) => result = self.add_uring(result as u32, Addr(second))?,
            Some(Under::Map(ring)) => {
                let real = Span::pages(Addr(result as u64), second);
                let protection = protection as u32 & (PROT_READ | PROT_WRITE | PROT_EXEC);
                result = self
                    .client
                    .map(&mut self.caller, &ring, real, offset, protection)?
                    .shadow
                    .start
                    .0 as i64;
            }
            Some(Under::Unmap) => {
                let range = Span::pages(Addr(first), second);
                self.client.drop_views(&|_, view| view.shadow.overlaps(range));
                self.client.unmap_dropped(self.caller.stopped)?;
            }
            Some(Under::Destroy(context, _)) => {
                let range = context.borrow().view.shadow;
                self.caller.stopped.inject(Sysno::munmap, &[range.start.0, range.length])?;
                self.caller.witness.inspect(|it| it.log_unmapped(range));
                self.client.drop_views(&|_, view| view.shadow == range);
            }
            Some(Under::Register(ring, registering)) => {
                result = registering.finish(&self.caller, &mut ring.borrow_mut(), call, result);
                self.note_numbers(call, result);
            }
            Some(Under::Enter(_) | Under::Other) | None => {}
        }

        let submitted =
            owed.or(Some(result).filter(|it| call.number == __NR_io_uring_enter && *it > 0));
        self.progress.owe(self.client, submitted.filter(|_| is_resumed).map(|it| (site(call), it)));
        if call.has_ended_early {
            // The kernel restarts a call only on its way through signal handling.
            self.caller.stopped.interrupt()?;
        }
        Ok(match submitted {
            // No handler may make it fail, now that it has submitted.
            Some(_) if is_resumed => ERESTARTNOINTR,
            None if call.has_ended_early => ERESTARTNOHAND,
            submitted => submitted.unwrap_or(result),
        })
    }

    /// `result` is how many more events the kernel has put into the mirror of `room`.
    fn return_events(
        &self,
        context: &mut Context,
        mut events: Vec<IoEvent>,
        room: Span,
        result: i64,
        is_resumed: bool,
    ) -> i64 {
        let (Caller { home, witness, .. }, mut more) =
            (&self.caller, vec![IoEvent::new_zeroed(); result.max(0) as usize]);
        if home.mirror.read(room.start, more.as_mut_bytes()).is_ok() {
            events.extend(more.into_iter().map(|event| context.complete(event, *witness)));
        }
        let returns_some =
            !is_resumed && !events.is_empty() && (result >= 0 || result == -i64::from(EINTR));
        if returns_some && home.write(room.start, events.as_bytes(), *witness) {
            return events.len() as i64;
        }
        context.put_back(&events);
        if returns_some { -i64::from(EFAULT) } else { result }
    }

    /// `id` is where the kernel has put the new context's id.
    fn add_context(&mut self, id: Addr) -> io::Result<()> {
        let real = Addr(self.caller.stopped.read_value(id)?);
        let context = Context::new(&mut self.caller, real)?;
        self.caller.home.write(id, context.view.shadow.start.0.as_bytes(), self.caller.witness);
        self.client.add_context(context);
        Ok(())
    }

    fn add_uring(&mut self, fd: u32, address: Addr) -> io::Result<i64> {
        let (home, witness, task) =
            (self.caller.home, self.caller.witness, self.caller.stopped.task());
        let mut params: Params = task.read_value(address)?;
        // Before Linux 5.12, nothing tells one ring's descriptor from another's.
        let is_usable = params.features & FEAT_NATIVE_WORKERS != 0;
        let Some(file) = refusable(files::duplicate(task, fd))?.ok().filter(|_| is_usable) else {
            let why =
                "refused the program's io_uring: recording one takes Linux 5.12 and pidfd_getfd";
            witness.inspect(|it| it.warn(why.into()));
            return self
                .caller
                .stopped
                .inject(Sysno::close, &[fd.into()])
                .map(|_| -i64::from(ENOSYS));
        };
        let is_open = |ring: &Uring| {
            fs::metadata(files::link(task, ring.fd)).is_ok_and(|it| FileId::of(&it) == ring.file)
        };
        let position = self.client.make_room(&is_open);
        params.features &= KNOWN_FEATURES;
        self.client
            .add_uring(Uring::new(file, fd, params, Registered::new(home, position))?, position);
        home.write(address, params.as_bytes(), witness);
        Ok(fd.into())
    }

    /// Follows the indices by which the thread may name rings.
    fn note_numbers(&mut self, call: &Call, count: i64) {
        let command = call.args[1] as u32 & !REGISTER_USE_REGISTERED_RING;
        for position in
            (0..count as u64).filter(|_| matches!(command, REGISTER_RING_FDS | UNREGISTER_RING_FDS))
        {
            let Some([index, _, fd, _]) =
                self.caller.home.read_value::<[u32; 4]>(call.args[2] + 16 * position)
            else {
                break;
            };
            let ring = self
                .uring(Handle { number: fd, is_registered: false })
                .filter(|_| command == REGISTER_RING_FDS);
            if let Some(entry) = self.progress.numbered.get_mut(index as usize) {
                *entry = ring.as_ref().map(Rc::downgrade).unwrap_or_default();
            }
        }
    }
}

fn negated(errno: Errno) -> i64 {
    -i64::from(errno.raw_os_error())
}
